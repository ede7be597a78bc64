/* The ranges of a request, and how far a transfer has come along them. */
#pragma once

#include "server/node/node.h"

struct range_request {
    uint64_t lease_id, allocation_id, offset, size_bytes;
};

/* The ranges stay in the adapter's own form, so that a call needs no second list of them. */
struct range_list {
    const void *items;
    size_t count;
    /* False if the request has left that one out. */
    bool (*read)(const void *items, size_t index, struct range_request *out);
};

/* A copy of it walks the same ranges, which are never changed. None of them is empty. */
struct range_cursor {
    struct alloc_range *ranges;
    size_t count, next;
    uint64_t offset; /* In the next range. */
    uint64_t left_bytes;
};

enum range_use { RANGES_TO_READ, RANGES_TO_WRITE };

/* Copies the ranges and checks them all, so that a request with one bad range moves nothing. The
 * cursor needs closing after a failure too, but its copies do not. */
gpupool_error *range_cursor_open(struct range_cursor *cursor, const struct caller *caller,
                                 struct range_list list, enum range_use use);
void range_cursor_close(struct range_cursor *cursor);

/* These two need bytes to be left. A step stays within one range. */
struct device *range_cursor_device(const struct range_cursor *cursor, const struct node *node);
struct alloc_range range_cursor_step(struct range_cursor *cursor, uint64_t most_bytes);

/* Steps over so many bytes, and gives a copy that walks just those. */
struct range_cursor range_cursor_split(struct range_cursor *cursor, uint64_t size_bytes);

/* Two long lists count as overlapping, since it would take too long to find out. */
bool range_cursors_may_overlap(const struct range_cursor *first, const struct range_cursor *second);
