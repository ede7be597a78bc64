/* Divides a batch into strands, which run side by side. A strand is some of one server's items, and
 * is nearly always a single call. */
#pragma once

#include "client/src/cache/ranking.h"
#include "client/src/cache/request.h"
#include "client/src/calls/transport/key_call.h"

/* The part of the plan's lists from `start` up to `end`. */
struct strand {
    struct member *member;
    size_t start, end;
};

struct plan {
    const struct request *request;
    /* These three are in step, and have each server's items together. They lack the items that can
     * only miss. */
    gpupool_cache_item **items;
    ProtobufCBinaryData *keys;
    uint64_t *sizes;

    struct strand *strands;
    size_t strand_count;
};

/* The ranking must have a member. Destroy the plan whatever the result. */
gpupool_error *plan_make(const struct request *request, const struct ranking *ranking,
                         struct plan *out);
void plan_destroy(struct plan *plan);

/* Takes as many items from the start of the strand as one call may have. */
struct key_call plan_take_call(const struct plan *plan, struct strand *strand);
