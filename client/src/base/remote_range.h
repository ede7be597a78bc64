/* Ranges of a server's memory, and the one way to cut them into pieces. */
#pragma once

#include "client/src/base/state.h"

enum direction { TO_DEVICE, TO_HOST };

/* A range of an allocation, which is not empty. It holds no reference, so if another thread frees
 * the allocation, the call that names it just fails. */
struct remote_range {
    struct server *server;
    uint64_t lease_id, allocation_id, offset, size_bytes;
    char *host; /* The other side of the copy, if that is in this process. */
};

PbRange remote_range_encode(const struct remote_range *range);

/* How far a copy has come through a list of ranges. */
struct range_cursor {
    const struct remote_range *next;
    uint64_t offset; /* In `next`. */
    uint64_t left_bytes;
};

struct range_cursor range_cursor_start(const struct remote_range *ranges, size_t count);
/* The next piece, which lies in one range and has at most `most` bytes. Some must be left. */
struct remote_range range_cursor_take(struct range_cursor *cursor, uint64_t most);
