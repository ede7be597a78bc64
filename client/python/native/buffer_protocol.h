/* _native.Exporter: a base class that gives mapped memory the buffer protocol, which a class that
 * is written in Python cannot have before 3.12. */
#pragma once

#include <Python.h>
#include <stdbool.h>

/* Adds the class to the module. If that fails, an exception is set. */
bool exporter_add_type(PyObject *module);
