#include "client/cli/support/or_exit.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/invariant.h"

enum { FIRST_CAPACITY = 8 };

void *or_exit(void *allocated)
{
    if (!allocated) {
        (void)fputs("gpupool: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return allocated;
}

void *array_grow(void *items, size_t item_bytes, size_t count, size_t *capacity)
{
    INVARIANT(count <= *capacity);
    if (count < *capacity)
        return items;
    *capacity = 2 * *capacity + FIRST_CAPACITY;
    return or_exit(reallocarray(items, *capacity, item_bytes));
}
