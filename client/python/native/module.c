/* gpupool._native does what ctypes cannot do safely. gpupool/_native.pyi describes it. */
#include <Python.h>

#include "client/python/native/buffer_protocol.h"
#include "client/python/native/cache_items.h"
#include "client/python/native/dlpack.h"
#include "client/python/native/handle.h"
#include "client/python/native/owner.h"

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

static PyObject *free_garbage(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    if (owners_have_garbage()) {
        PyThreadState *thread = PyEval_SaveThread();
        owners_free_garbage();
        PyEval_RestoreThread(thread);
    }
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"address_of", address_of, METH_O, NULL},
    {"free_garbage", free_garbage, METH_NOARGS, NULL},
    {"export_dlpack", export_dlpack, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "gpupool._native", .m_size = -1,
                                 .m_methods = functions};

static bool add_members(PyObject *module)
{
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"CLIENT", OWNER_CLIENT},   {"WATCH", OWNER_WATCH}, {"LEASE", OWNER_LEASE},
        {"BLOCK", OWNER_BLOCK},     {"RANGE", OWNER_RANGE}, {"SLOT", OWNER_SLOT},
        {"SLOT_COUNT", SLOT_COUNT},
    };
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) != 0)
            return false;
    return handle_add_type(module) && exporter_add_type(module) && cache_items_add_type(module);
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (!module)
        return NULL;
    if (!add_members(module)) {
        Py_DECREF(module);
        return NULL;
    }
    /* This runs after every atexit handler, which may still use its leases. If Python has no room
     * for the function, the leases that are left expire instead. */
    (void)Py_AtExit(handles_close_at_exit);
    return module;
}
