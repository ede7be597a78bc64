/* A position in a buffer that is being read or filled. */
#pragma once

#include "common/base.h"

struct byte_cursor {
    uint8_t *bytes;
    size_t size; /* How many bytes are left to read, or how much room is left to fill. */
};

static inline void cursor_advance(struct byte_cursor *cursor, size_t count)
{
    SUBTRACT(cursor->size, count);
    cursor->bytes += count;
}
