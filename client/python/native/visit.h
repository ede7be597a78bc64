/* The visitor that Python passes to the library's lists. A callback of ctypes would swallow
 * exceptions, and Ctrl-C with them. */
#pragma once

#include <gpupool/gpupool.h>

/* The context is a tuple of two: a function, which is called with the item's address, and a list,
 * which gets that function's exception. An exception ends the visits. It takes the GIL itself. */
GPUPOOL_API int gpupool_python_visit(const void *item, void *context);
