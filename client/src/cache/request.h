/* What a program asks of the cache. */
#pragma once

#include "client/src/base/state.h"

struct request {
    gpupool_cache_verb verb;
    const char *name_space;
    gpupool_cache_item *items;
    size_t count;
    const _Atomic bool *is_cancelled; /* Or NULL. */
};

/* Makes misses of all the items, and checks them. */
gpupool_error *request_prepare(const struct request *request);

/* The size of an item's pieces together, or 0 for a verb that has no use for them. */
uint64_t request_piece_bytes(const struct request *request, const gpupool_cache_item *item);
