#include "client/python/native/cache_items.h"

#include <gpupool/gpupool.h>
#include <stdlib.h>
#include <string.h>

/* A larger value is copied without the GIL. */
enum { LARGE_VALUE_BYTES = 1 << 20 };

struct cache_items {
    PyObject base;
    PyObject *keys; /* A tuple, which keeps the keys' bytes. */
    gpupool_cache_item *items;
    Py_ssize_t count;
    gpupool_cache_piece *pieces;
    Py_buffer *views; /* One for each piece. */
    Py_ssize_t view_count;
};

static void *allocate(Py_ssize_t count, size_t size)
{
    void *memory = PyMem_Calloc((size_t)count, size);
    if (!memory)
        PyErr_NoMemory();
    return memory;
}

/* ---- Keys ---- */

/* A lone key or value would otherwise pass for a list of its characters. */
static PyObject *as_tuple(PyObject *object, const char *what)
{
    if (PyUnicode_Check(object) || PyBytes_Check(object) || PyByteArray_Check(object) ||
        PyMemoryView_Check(object))
        return PyErr_Format(PyExc_TypeError, "the %s must be in a list, even if there is just one",
                            what);
    return PySequence_Tuple(object);
}

static bool read_key(PyObject *key, Py_ssize_t index, gpupool_cache_item *item)
{
    Py_ssize_t size = 0;
    if (PyBytes_Check(key)) {
        item->key = PyBytes_AsString(key);
        size = PyBytes_Size(key);
    } else if (PyUnicode_Check(key)) {
        item->key = PyUnicode_AsUTF8AndSize(key, &size);
    } else {
        PyErr_Format(PyExc_TypeError, "item %zd: a key must be bytes or a str, not %R", index,
                     Py_TYPE(key));
    }
    item->key_size = (size_t)size;
    return item->key != NULL;
}

static bool read_keys(struct cache_items *self, PyObject *keys)
{
    self->keys = as_tuple(keys, "keys");
    if (!self->keys)
        return false;
    Py_ssize_t count = PyTuple_Size(self->keys);
    self->items = allocate(count, sizeof *self->items);
    if (!self->items)
        return false;
    self->count = count;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!read_key(PyTuple_GetItem(self->keys, i), i, &self->items[i]))
            return false;
    return true;
}

/* ---- Values and buffers ---- */

/* Appends all the pieces to one list, and notes how many each item has. */
static bool list_pieces(struct cache_items *self, PyObject *values, PyObject *list)
{
    if (PyTuple_Size(values) != self->count) {
        PyErr_Format(PyExc_ValueError, "there are %zd keys, but %zd values or buffers", self->count,
                     PyTuple_Size(values));
        return false;
    }
    for (Py_ssize_t i = 0; i < self->count; i++) {
        PyObject *value = PyTuple_GetItem(values, i);
        Py_ssize_t end = PyList_Size(list);
        bool is_in_pieces = PyList_Check(value) || PyTuple_Check(value);
        if ((is_in_pieces ? PyList_SetSlice(list, end, end, value) : PyList_Append(list, value)) !=
            0)
            return false;
        self->items[i].piece_count = (size_t)(PyList_Size(list) - end);
    }
    return true;
}

/* What is no plain buffer goes to `adapt`, which makes one of it or says what is wrong. */
static bool view_piece(PyObject *piece, Py_ssize_t index, int to_fill, PyObject *adapt,
                       Py_buffer *out)
{
    int flags = to_fill ? PyBUF_WRITABLE : PyBUF_SIMPLE;
    if (PyObject_GetBuffer(piece, out, flags) == 0)
        return true;
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    PyObject *adapted =
        PyObject_CallFunction(adapt, "OnO", piece, index, to_fill ? Py_True : Py_False);
    bool has_view = adapted && PyObject_GetBuffer(adapted, out, flags) == 0;
    Py_XDECREF(adapted);
    return has_view;
}

static bool view_pieces(struct cache_items *self, PyObject *list, int to_fill, PyObject *adapt)
{
    self->pieces = allocate(PyList_Size(list), sizeof *self->pieces);
    self->views = allocate(PyList_Size(list), sizeof *self->views);
    if (!self->pieces || !self->views)
        return false;
    for (Py_ssize_t i = 0; i < self->count; i++) {
        self->items[i].pieces = &self->pieces[self->view_count];
        for (size_t left = self->items[i].piece_count; left > 0; left--) {
            Py_buffer *view = &self->views[self->view_count];
            if (!view_piece(PyList_GetItem(list, self->view_count), i, to_fill, adapt, view))
                return false;
            self->pieces[self->view_count++] = (gpupool_cache_piece){view->buf, (size_t)view->len};
        }
    }
    return true;
}

static bool read_values(struct cache_items *self, PyObject *given, int to_fill, PyObject *adapt)
{
    PyObject *values = as_tuple(given, to_fill ? "buffers" : "values");
    PyObject *list = values ? PyList_New(0) : NULL;
    bool is_read =
        list && list_pieces(self, values, list) && view_pieces(self, list, to_fill, adapt);
    Py_XDECREF(list);
    Py_XDECREF(values);
    return is_read;
}

/* ---- The class ---- */

static PyObject *items_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)keywords;
    PyObject *keys = NULL, *values = NULL, *adapt = Py_None;
    int to_fill = false;
    if (!PyArg_ParseTuple(arguments, "O|OpO", &keys, &values, &to_fill, &adapt))
        return NULL;
    struct cache_items *self = (struct cache_items *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    if (read_keys(self, keys) && (!values || read_values(self, values, to_fill, adapt)))
        return &self->base;
    Py_DECREF(&self->base);
    return NULL;
}

static PyObject *release_views(PyObject *object, PyObject *unused)
{
    (void)unused;
    struct cache_items *self = (struct cache_items *)object;
    while (self->view_count > 0)
        PyBuffer_Release(&self->views[--self->view_count]);
    return Py_NewRef(Py_None);
}

static void items_dealloc(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    struct cache_items *self = (struct cache_items *)object;
    Py_DECREF(release_views(object, NULL));
    for (Py_ssize_t i = 0; i < self->count; i++)
        free(self->items[i].value);
    PyMem_Free(self->views);
    PyMem_Free(self->pieces);
    PyMem_Free(self->items);
    Py_XDECREF(self->keys);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *list_results(PyObject *object, PyObject *(*result_of)(gpupool_cache_item *item))
{
    struct cache_items *self = (struct cache_items *)object;
    PyObject *list = PyList_New(self->count);
    for (Py_ssize_t i = 0; list && i < self->count; i++) {
        PyObject *result = result_of(&self->items[i]);
        if (result)
            PyList_SetItem(list, i, result);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *flag_of(gpupool_cache_item *item)
{
    return Py_NewRef(item->ok ? Py_True : Py_False);
}

/* Each value is freed once it is copied, so that a batch never takes twice its size. */
static PyObject *take_value(gpupool_cache_item *item)
{
    if (!item->value)
        return Py_NewRef(Py_None);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)item->value_size);
    if (!bytes)
        return NULL;
    void *target = PyBytes_AsString(bytes), *value = item->value;
    item->value = NULL;
    PyThreadState *thread = item->value_size > LARGE_VALUE_BYTES ? PyEval_SaveThread() : NULL;
    memcpy(target, value, item->value_size);
    free(value);
    if (thread)
        PyEval_RestoreThread(thread);
    return bytes;
}

static PyObject *flags(PyObject *self, PyObject *unused)
{
    (void)unused;
    return list_results(self, flag_of);
}

static PyObject *take_values(PyObject *self, PyObject *unused)
{
    (void)unused;
    return list_results(self, take_value);
}

static PyObject *get_address(PyObject *self, void *unused)
{
    (void)unused;
    return PyLong_FromVoidPtr(((struct cache_items *)self)->items);
}

static PyObject *get_count(PyObject *self, void *unused)
{
    (void)unused;
    return PyLong_FromSsize_t(((struct cache_items *)self)->count);
}

static PyMethodDef methods[] = {
    {"flags", flags, METH_NOARGS, NULL},
    {"take_values", take_values, METH_NOARGS, NULL},
    {"release_views", release_views, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "address", .get = get_address},
    {.name = "count", .get = get_count},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, items_new},
    {Py_tp_dealloc, items_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

static PyType_Spec items_spec = {
    .name = "gpupool._native.CacheItems", .basicsize = sizeof(struct cache_items), .slots = slots};

bool cache_items_add_type(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&items_spec);
    bool is_added = PyModule_AddObjectRef(module, "CacheItems", type) == 0;
    Py_XDECREF(type);
    return is_added;
}
