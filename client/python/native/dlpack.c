#include "client/python/native/dlpack.h"

#include <stdlib.h>

#include "client/python/native/handle.h"

#define LEGACY_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"
enum { DLPACK_UNSIGNED = 1, DLPACK_READ_ONLY = 1 };

/* These three have the layouts of DLTensor, DLManagedTensor and DLManagedTensorVersioned. */
struct tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct legacy {
    struct tensor tensor;
    struct exported_memory *exported;
    void (*deleter)(struct legacy *);
};

struct versioned {
    uint32_t major, minor;
    struct exported_memory *exported;
    void (*deleter)(struct versioned *);
    uint64_t flags;
    struct tensor tensor;
};

/* A consumer gets one of the two forms, and its deleter frees all of this. */
struct exported_memory {
    struct legacy legacy;
    struct versioned versioned;
    int64_t size, stride;
    struct owner *owner;
};

static void export_free(struct exported_memory *exported)
{
    owner_discard(exported->owner);
    free(exported);
}

static void delete_legacy(struct legacy *legacy)
{
    export_free(legacy->exported);
}

static void delete_versioned(struct versioned *versioned)
{
    export_free(versioned->exported);
}

/* A capsule that still has its first name was never used. A consumer renames it, and calls the
 * deleter itself. */
static void destroy_capsule(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, LEGACY_NAME))
        delete_legacy(PyCapsule_GetPointer(capsule, LEGACY_NAME));
    else if (PyCapsule_IsValid(capsule, VERSIONED_NAME))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED_NAME));
}

PyObject *export_dlpack(PyObject *module, PyObject *arguments)
{
    (void)module;
    struct owner *owner = NULL;
    PyObject *address = NULL;
    Py_ssize_t size = 0;
    int is_read_only = 0, is_versioned = 0;
    struct tensor tensor = {
        .rank = 1, .type_code = DLPACK_UNSIGNED, .type_bits = 8, .type_lanes = 1};
    if (!PyArg_ParseTuple(arguments, "O&O!n(ii)pp", handle_to_owner, &owner, &PyLong_Type, &address,
                          &size, &tensor.device_type, &tensor.device_id, &is_read_only,
                          &is_versioned))
        return NULL;
    struct exported_memory *exported = malloc(sizeof *exported);
    if (!exported)
        return PyErr_NoMemory();
    tensor.data = PyLong_AsVoidPtr(address);
    tensor.shape = &exported->size;
    tensor.strides = &exported->stride;
    *exported = (struct exported_memory){
        .legacy = {.tensor = tensor, .exported = exported, .deleter = delete_legacy},
        .versioned = {.major = 1,
                      .exported = exported,
                      .deleter = delete_versioned,
                      .flags = is_read_only ? DLPACK_READ_ONLY : 0,
                      .tensor = tensor},
        .size = size,
        .stride = 1,
        .owner = owner_retain(owner),
    };
    PyObject *capsule = NULL;
    if (is_versioned)
        capsule = PyCapsule_New(&exported->versioned, VERSIONED_NAME, destroy_capsule);
    else
        capsule = PyCapsule_New(&exported->legacy, LEGACY_NAME, destroy_capsule);
    if (!capsule)
        export_free(exported);
    return capsule;
}
