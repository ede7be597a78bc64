/* Ends the program when host memory runs out, so that no caller has to handle that failure. */
#pragma once

#include <stddef.h>

#include "common/error.h"

/* Gives back what an allocating call returned. If that is NULL, it ends the program. */
NEVER_NULL void *or_exit(void *allocated);

/* Gives the array, moved if need be, with room for one item after its first `count`. */
NEVER_NULL void *array_grow(void *items, size_t item_bytes, size_t count, size_t *capacity);
