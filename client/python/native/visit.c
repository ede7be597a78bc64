#include <Python.h>

#include "client/python/native/visit.h"

#include "common/invariant.h"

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

int gpupool_python_visit(const void *item, void *context)
{
    PyGILState_STATE state = PyGILState_Ensure();
    INVARIANT(PyTuple_Size(context) == 2);
    PyObject *function = PyTuple_GetItem(context, 0), *failures = PyTuple_GetItem(context, 1);
    PyObject *result = PyObject_CallFunction(function, "N", PyLong_FromVoidPtr((void *)item));
    bool has_failed = result == NULL;
    if (has_failed)
        keep_exception(failures);
    Py_XDECREF(result);
    PyGILState_Release(state);
    return has_failed;
}
