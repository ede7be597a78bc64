/* _native.export_dlpack: exports mapped memory to other libraries, as a DLPack capsule. */
#pragma once

#include <Python.h>

PyObject *export_dlpack(PyObject *module, PyObject *arguments);
