#include "client/python/native/buffer_protocol.h"

/* The object that a view refers to. It holds a pin, so releasing the view lets go of the memory. It
 * has the buffer protocol itself, since some consumers, such as pickle.PickleBuffer, ask a view's
 * object for another view. */
struct exported_memory {
    PyObject base;
    PyObject *pin;
    void *address;
    Py_ssize_t size;
    int is_read_only;
};

static PyObject *export_type;

static int export_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    struct exported_memory *exported = (struct exported_memory *)self;
    return PyBuffer_FillInfo(view, self, exported->address, exported->size, exported->is_read_only,
                             flags);
}

static void export_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(((struct exported_memory *)self)->pin);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyType_Slot export_slots[] = {
    {Py_bf_getbuffer, export_get_buffer}, {Py_tp_dealloc, export_dealloc}, {0}};

static PyType_Spec export_spec = {.name = "gpupool._native.Export",
                                  .basicsize = sizeof(struct exported_memory),
                                  .flags = Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                  .slots = export_slots};

/* The tuple is what BufferBase._export returns. */
static PyObject *export_new(PyObject *tuple)
{
    PyObject *pin = NULL, *address = NULL;
    Py_ssize_t size = 0;
    int is_read_only = 0;
    if (!PyArg_ParseTuple(tuple, "OOnp", &pin, &address, &size, &is_read_only))
        return NULL;
    struct exported_memory *exported =
        (struct exported_memory *)PyType_GenericAlloc((PyTypeObject *)export_type, 0);
    if (!exported)
        return NULL;
    exported->pin = Py_NewRef(pin);
    exported->address = PyLong_AsVoidPtr(address);
    exported->size = size;
    exported->is_read_only = is_read_only;
    return &exported->base;
}

static int exporter_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    view->obj = NULL;
    int is_memoryview = (flags & PyBUF_FULL_RO) == PyBUF_FULL_RO;
    PyObject *tuple = PyObject_CallMethod(self, "_export", "i", is_memoryview);
    if (!tuple)
        return -1;
    PyObject *exported = export_new(tuple);
    Py_DECREF(tuple);
    if (!exported)
        return -1;
    int result = export_get_buffer(exported, view, flags);
    Py_DECREF(exported);
    return result;
}

static PyType_Slot exporter_slots[] = {{Py_bf_getbuffer, exporter_get_buffer}, {0}};

static PyType_Spec exporter_spec = {
    .name = "gpupool._native.Exporter", .flags = Py_TPFLAGS_BASETYPE, .slots = exporter_slots};

bool exporter_add_type(PyObject *module)
{
    export_type = PyType_FromSpec(&export_spec);
    if (!export_type)
        return false;
    PyObject *exporter_type = PyType_FromSpec(&exporter_spec);
    bool is_added = PyModule_AddObjectRef(module, "Exporter", exporter_type) == 0;
    Py_XDECREF(exporter_type);
    return is_added;
}
