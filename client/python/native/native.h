/* gpupool._native: what ctypes cannot do safely. gpupool/_native.pyi describes it. */
#pragma once

#include <Python.h>

#include "client/python/native/owner.h"

extern PyType_Spec handle_spec, exporter_spec;
extern PyObject *handle_type;

/* A converter for "O&". It borrows an open handle's owner, and makes NULL of None. */
int handle_to_owner(PyObject *object, void *out);

/* Closes the handles that outlived the interpreter. */
void handles_close_survivors(void);

PyObject *export_dlpack(PyObject *module, PyObject *arguments);
