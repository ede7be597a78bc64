#include "client/python/native/native.h"

#include "client/python/native/allocator.h"

static PyObject *address_of(PyObject *module, PyObject *object)
{
    (void)module;
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) != 0)
        return NULL;
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

static void keep_exception(PyObject *list)
{
    PyObject *type = NULL, *exception = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (PyList_Append(list, exception) != 0)
        PyErr_Clear();
    Py_XDECREF(type);
    Py_XDECREF(exception);
    Py_XDECREF(traceback);
}

GPUPOOL_API int gpupool_python_visit(const void *item, void *context);

/* A visitor for the library's lists. Its context is a function of an item's address, and a list for
 * that function's exception. A ctypes callback would swallow that, and Ctrl-C with it. */
int gpupool_python_visit(const void *item, void *context)
{
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallFunction(PyTuple_GetItem(context, 0), "N", PyLong_FromVoidPtr((void *)item));
    int has_failed = result == NULL;
    if (has_failed)
        keep_exception(PyTuple_GetItem(context, 1));
    Py_XDECREF(result);
    PyGILState_Release(state);
    return has_failed;
}

static PyMethodDef functions[] = {
    {"address_of", address_of, METH_O, NULL},
    {"export_dlpack", export_dlpack, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gpupool._native", .m_size = -1,
                                 .m_methods = functions};

static bool populate(PyObject *module)
{
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"CLIENT", OWNER_CLIENT},
        {"WATCH", OWNER_WATCH},
        {"LEASE", OWNER_LEASE},
        {"BLOCK", OWNER_BLOCK},
        {"PART", OWNER_PART},
        {"SLOT", OWNER_SLOT},
        {"SLOT_COUNT", ALLOCATOR_SLOT_COUNT},
    };
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) != 0)
            return false;
    handle_type = PyType_FromSpec(&handle_spec);
    if (PyModule_AddObjectRef(module, "Handle", handle_type) != 0)
        return false;
    PyObject *exporter_type = PyType_FromSpec(&exporter_spec);
    bool is_added = PyModule_AddObjectRef(module, "Exporter", exporter_type) == 0;
    Py_XDECREF(exporter_type);
    return is_added;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && !populate(module))
        Py_CLEAR(module);
    /* Later than any atexit handler, which may still use its leases. If Python's table is full,
     * the survivors' leases run out instead. */
    if (module)
        (void)Py_AtExit(handles_close_survivors);
    return module;
}
