/* A Python object's reference to an owner, which can be dropped before the object dies. */
#include "client/python/native/native.h"

#include <sys/queue.h>

#include "client/python/native/allocator.h"

struct handle {
    PyObject base;
    struct owner *owner; /* NULL once closed. */
    bool is_pin;         /* It stands for a call or a view, which may outlive the interpreter. */
    LIST_ENTRY(handle) link;
};

PyObject *handle_type;

/* Python's lock guards it. */
static LIST_HEAD(, handle) handles = LIST_HEAD_INITIALIZER(handles);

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
    if (Py_IS_TYPE(object, (PyTypeObject *)handle_type))
        *owner = open_owner(object);
    else if (object != Py_None)
        PyErr_SetString(PyExc_TypeError, "expected a handle");
    return *owner || object == Py_None;
}

static void release_unlocked(struct owner *owner)
{
    PyThreadState *thread = PyEval_SaveThread();
    owner_release(owner);
    PyEval_RestoreThread(thread);
}

/* Takes over one reference. */
static PyObject *wrap(struct owner *owner, bool is_pin)
{
    if (!owner)
        return PyErr_NoMemory();
    struct handle *handle = (struct handle *)PyType_GenericAlloc((PyTypeObject *)handle_type, 0);
    if (!handle) {
        release_unlocked(owner);
        return NULL;
    }
    handle->owner = owner;
    handle->is_pin = is_pin;
    LIST_INSERT_HEAD(&handles, handle, link);
    return &handle->base;
}

static PyObject *handle_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)type, (void)keywords;
    int kind = 0;
    PyObject *number = NULL;
    struct owner *parent = NULL, *needed = NULL;
    if (!PyArg_ParseTuple(arguments, "iO!|O&O&", &kind, &PyLong_Type, &number, handle_to_owner,
                          &parent, handle_to_owner, &needed))
        return NULL;
    void *object = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred())
        return NULL;
    if (kind == OWNER_SLOT && (uintptr_t)object >= ALLOCATOR_SLOT_COUNT)
        return PyErr_Format(PyExc_ValueError, "there is no allocator slot %R", number);
    struct owner *owner = owner_new((enum owner_kind)kind, object, parent, needed);
    if (owner && kind == OWNER_SLOT)
        owner->object = allocator_bind((uintptr_t)object, parent);
    return wrap(owner, false);
}

static PyObject *handle_pin(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct owner *owner = ((struct handle *)self)->owner;
    return owner ? wrap(owner_retain(owner), true) : Py_NewRef(Py_None);
}

static struct owner *take_owner(struct handle *handle)
{
    struct owner *owner = handle->owner;
    if (owner)
        LIST_REMOVE(handle, link);
    handle->owner = NULL;
    return owner;
}

/* Python's lock is given up only where the library will be called, since getting it back can take
 * a whole time slice. */
static void drop(struct owner *owner)
{
    if (!owner)
        return;
    size_t count = atomic_load(&owner->references);
    while (count > 1)
        if (atomic_compare_exchange_weak(&owner->references, &count, count - 1))
            return;
    release_unlocked(owner);
}

static PyObject *handle_close(PyObject *self, PyObject *unused)
{
    (void)unused;
    drop(take_owner((struct handle *)self));
    return Py_NewRef(Py_None);
}

static PyObject *handle_defer(PyObject *self, PyObject *unused)
{
    (void)unused;
    struct owner *owner = ((struct handle *)self)->owner;
    if (owner)
        owner->is_deferred = true;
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
    drop(take_owner((struct handle *)self));
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *get_address(PyObject *self, void *unused)
{
    (void)unused;
    struct owner *owner = open_owner(self);
    return owner ? PyLong_FromVoidPtr(owner->object) : NULL;
}

static PyObject *get_references(PyObject *self, void *unused)
{
    (void)unused;
    struct owner *owner = ((struct handle *)self)->owner;
    return PyLong_FromSize_t(owner ? atomic_load(&owner->references) : 0);
}

/* What is pinned stays, since a daemon thread may still be using it. Its lease runs out. */
void handles_close_survivors(void)
{
    for (struct handle *handle = LIST_FIRST(&handles), *next; handle; handle = next) {
        next = LIST_NEXT(handle, link);
        if (handle->is_pin)
            continue;
        if (handle->owner->kind == OWNER_BLOCK)
            handle->owner->is_deferred = true;
        owner_release(take_owner(handle));
    }
}

static PyMethodDef methods[] = {
    {"pin", handle_pin, METH_NOARGS, NULL},         {"close", handle_close, METH_NOARGS, NULL},
    {"defer", handle_defer, METH_NOARGS, NULL},     {"__enter__", handle_enter, METH_NOARGS, NULL},
    {"__exit__", handle_close, METH_VARARGS, NULL}, {0},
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

PyType_Spec handle_spec = {
    .name = "gpupool._native.Handle", .basicsize = sizeof(struct handle), .slots = slots};
