/* _native.CacheItems: a batch's list of gpupool_cache_item, with the objects that it points into.
 * gpupool/_native.pyi describes its methods. */
#pragma once

#include <Python.h>
#include <stdbool.h>

/* Adds the class to the module. If that fails, an exception is set. */
bool cache_items_add_type(PyObject *module);
