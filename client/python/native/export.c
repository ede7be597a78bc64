/* Lends mapped memory to other libraries, through the buffer protocol and DLPack. */
#include "client/python/native/native.h"

#include <stdlib.h>

/* ---- The buffer protocol, which a Python class cannot have before 3.12 ---- */

/* The view's object is a pin, so releasing the view lets go of the memory. */
static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    PyObject *pin = NULL, *address = NULL;
    Py_ssize_t size = 0;
    int is_read_only = 0, result = -1;
    view->obj = NULL;
    PyObject *loan =
        PyObject_CallMethod(self, "_lend", "i", (flags & PyBUF_FULL_RO) == PyBUF_FULL_RO);
    if (loan && PyArg_ParseTuple(loan, "OOnp", &pin, &address, &size, &is_read_only))
        result = PyBuffer_FillInfo(view, pin, PyLong_AsVoidPtr(address), size, is_read_only, flags);
    Py_XDECREF(loan);
    return result;
}

static PyType_Slot exporter_slots[] = {{Py_bf_getbuffer, get_buffer}, {0}};

PyType_Spec exporter_spec = {
    .name = "gpupool._native.Exporter", .flags = Py_TPFLAGS_BASETYPE, .slots = exporter_slots};

/* ---- DLPack. The layouts are those of its ABI 1.0, and of the one before versions. ---- */

#define LEGACY_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"
enum { DLPACK_UNSIGNED = 1, DLPACK_READ_ONLY = 1 };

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
    struct loan *loan;
    void (*deleter)(struct legacy *);
};

struct versioned {
    uint32_t major, minor;
    struct loan *loan;
    void (*deleter)(struct versioned *);
    uint64_t flags;
    struct tensor tensor;
};

struct loan {
    struct legacy legacy;
    struct versioned versioned;
    int64_t size, stride;
    struct owner *owner;
};

static void loan_end(struct loan *loan)
{
    owner_release(loan->owner);
    free(loan);
}

static void delete_legacy(struct legacy *legacy)
{
    loan_end(legacy->loan);
}

static void delete_versioned(struct versioned *versioned)
{
    loan_end(versioned->loan);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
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
    struct loan *loan = malloc(sizeof *loan);
    if (!loan)
        return PyErr_NoMemory();
    tensor.data = PyLong_AsVoidPtr(address);
    tensor.shape = &loan->size;
    tensor.strides = &loan->stride;
    *loan = (struct loan){
        .legacy = {tensor, loan, delete_legacy},
        .versioned = {1, 0, loan, delete_versioned, is_read_only ? DLPACK_READ_ONLY : 0, tensor},
        .size = size,
        .stride = 1,
        .owner = owner_retain(owner),
    };
    PyObject *capsule = is_versioned
                            ? PyCapsule_New(&loan->versioned, VERSIONED_NAME, destroy_capsule)
                            : PyCapsule_New(&loan->legacy, LEGACY_NAME, destroy_capsule);
    if (!capsule)
        loan_end(loan);
    return capsule;
}
