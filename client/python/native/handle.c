#include "client/python/native/handle.h"

#include <sys/queue.h>

#include "common/invariant.h"

struct handle {
    PyObject base;
    struct owner *owner; /* NULL once closed. */
    bool is_pin;         /* It stands for a call or a view, which may outlive the interpreter. */
    LIST_ENTRY(handle) link;
};

static PyObject *handle_type;

/* The GIL guards this list and the members of every handle, until the interpreter has gone. */
static LIST_HEAD(, handle) open_handles = LIST_HEAD_INITIALIZER(open_handles);

/* For invariants only. The stable ABI lacks PyGILState_Check. If no thread holds the GIL,
 * PyThreadState_Get itself stops the process. */
static bool holds_gil(void)
{
    return PyThreadState_Get() == PyGILState_GetThisThreadState();
}

static struct owner *open_owner(PyObject *self)
{
    struct owner *owner = ((struct handle *)self)->owner;
    if (!owner)
        PyErr_SetString(PyExc_ValueError, "the handle is closed");
    return owner;
}

int handle_to_owner(PyObject *object, void *out)
{
    struct owner **owner = out;
    *owner = NULL;
    if (object == Py_None)
        return true;
    if (!Py_IS_TYPE(object, (PyTypeObject *)handle_type)) {
        PyErr_SetString(PyExc_TypeError, "expected a handle");
        return false;
    }
    *owner = open_owner(object);
    return *owner != NULL;
}

static void release_without_gil(struct owner *owner, void (*release)(struct owner *))
{
    PyThreadState *thread = PyEval_SaveThread();
    release(owner);
    PyEval_RestoreThread(thread);
}

/* Takes over one reference to the owner, which is NULL if there was no memory for it. */
static PyObject *make_handle(struct owner *owner, bool is_pin)
{
    INVARIANT(holds_gil());
    if (!owner)
        return PyErr_NoMemory();
    struct handle *handle = (struct handle *)PyType_GenericAlloc((PyTypeObject *)handle_type, 0);
    if (!handle) {
        release_without_gil(owner, owner_release);
        return NULL;
    }
    handle->owner = owner;
    handle->is_pin = is_pin;
    LIST_INSERT_HEAD(&open_handles, handle, link);
    return &handle->base;
}

static PyObject *handle_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)type;
    (void)keywords;
    int kind = 0;
    PyObject *number = NULL;
    struct owner *parent = NULL, *parent_lease = NULL;
    if (!PyArg_ParseTuple(arguments, "iO!|O&O&", &kind, &PyLong_Type, &number, handle_to_owner,
                          &parent, handle_to_owner, &parent_lease))
        return NULL;
    void *object = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred())
        return NULL;
    if (kind == OWNER_SLOT && (uintptr_t)object >= SLOT_COUNT)
        return PyErr_Format(PyExc_ValueError, "there is no allocator slot %R", number);
    struct owner *owner = owner_new((enum owner_kind)kind, object, parent, parent_lease);
    return make_handle(owner, false);
}

static PyObject *handle_pin(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct owner *owner = ((struct handle *)self)->owner;
    if (!owner)
        return Py_NewRef(Py_None);
    return make_handle(owner_retain(owner), true);
}

static struct owner *take_owner(struct handle *handle)
{
    struct owner *owner = handle->owner;
    if (owner)
        LIST_REMOVE(handle, link);
    handle->owner = NULL;
    return owner;
}

/* The GIL is given up only if the library will be called, since getting it back can take as long
 * as another thread's turn. */
static void close_with(struct handle *handle, void (*release)(struct owner *))
{
    INVARIANT(holds_gil());
    struct owner *owner = take_owner(handle);
    if (owner && !owner_release_unless_last(owner))
        release_without_gil(owner, release);
}

static PyObject *handle_close(PyObject *self, PyObject *unused)
{
    (void)unused;
    close_with((struct handle *)self, owner_release);
    return Py_NewRef(Py_None);
}

static PyObject *handle_leave_to_parent(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct owner *owner = ((struct handle *)self)->owner;
    if (owner)
        owner->is_left_to_parent = true;
    return Py_NewRef(Py_None);
}

static PyObject *handle_enter(PyObject *self, PyObject *unused)
{
    (void)unused;
    return Py_NewRef(self);
}

static void handle_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    close_with((struct handle *)self, owner_discard);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *get_address(PyObject *self, void *unused)
{
    (void)unused;
    struct owner *owner = open_owner(self);
    if (!owner)
        return NULL;
    return PyLong_FromVoidPtr(owner->object);
}

static PyObject *get_references(PyObject *self, void *unused)
{
    (void)unused;
    struct owner *owner = ((struct handle *)self)->owner;
    if (!owner)
        return PyLong_FromSize_t(0);
    size_t references = atomic_load(&owner->references);
    INVARIANT(references > 0);
    return PyLong_FromSize_t(references);
}

void handles_close_at_exit(void)
{
    INVARIANT(!Py_IsInitialized());
    owners_free_garbage();
    struct handle *next = NULL;
    for (struct handle *handle = LIST_FIRST(&open_handles); handle; handle = next) {
        next = LIST_NEXT(handle, link);
        if (handle->is_pin)
            continue;
        if (handle->owner->kind == OWNER_BLOCK)
            handle->owner->is_left_to_parent = true;
        owner_release(take_owner(handle));
    }
}

static PyMethodDef methods[] = {
    {"pin", handle_pin, METH_NOARGS, NULL},
    {"close", handle_close, METH_NOARGS, NULL},
    {"leave_to_parent", handle_leave_to_parent, METH_NOARGS, NULL},
    {"__enter__", handle_enter, METH_NOARGS, NULL},
    {"__exit__", handle_close, METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "address", .get = get_address},
    {.name = "references", .get = get_references},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, handle_new},
    {Py_tp_dealloc, handle_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

static PyType_Spec handle_spec = {
    .name = "gpupool._native.Handle", .basicsize = sizeof(struct handle), .slots = slots};

bool handle_add_type(PyObject *module)
{
    handle_type = PyType_FromSpec(&handle_spec);
    return PyModule_AddObjectRef(module, "Handle", handle_type) == 0;
}
