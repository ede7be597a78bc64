/* _native.Handle: a Python object's reference to an owner, which can be closed before the object
 * dies. gpupool/_native.pyi describes its methods. */
#pragma once

#include <Python.h>

#include "client/python/native/owner.h"

/* Adds the class to the module. If that fails, an exception is set. */
bool handle_add_type(PyObject *module);

/* A converter for "O&". It borrows an open handle's owner, and makes NULL of None. */
int handle_to_owner(PyObject *object, void *out);

/* Closes the handles that outlived the interpreter, and frees the garbage. Pins stay, since a
 * daemon thread may still be using one, and their leases expire. */
void handles_close_at_exit(void);
