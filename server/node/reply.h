/* The bytes of a reply. An adapter's visitors write them, an item at a time and often while a
 * device is locked, so that no result has to be copied first. The operations only look at their
 * size, and keep them for a retry. */
#pragma once

#include "common/base.h"

/* All zero is empty. */
struct reply {
    uint8_t *bytes; /* From malloc. */
    size_t size, capacity;
    bool lacks_memory; /* Something could not be added, so the call must fail. */
};

/* Makes the reply longer by `size` bytes, and returns where they are. NULL without memory. */
uint8_t *reply_extend(struct reply *reply, size_t size);

/* Leaves the reply empty, and gives its bytes for the caller to free, with no room to spare. */
uint8_t *reply_take(struct reply *reply);
