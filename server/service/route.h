/* The ranges of a request, and how far a walk along them has come. */
#pragma once

#include "server/service/service.h"

/* A copy of it walks the same ranges, which are never changed. None of them is empty. */
struct route {
    struct range *ranges; /* Whoever decoded it frees them, after a failure too. */
    size_t count, next;
    uint64_t offset; /* In the next range. */
    uint64_t left_bytes;
};

/* Checks them all first, so that a request with one bad range moves nothing. */
gpupool_error *route_decode(struct rpc_call *call, PbRange *const *ranges, size_t count,
                            bool are_targets, struct route *out);

/* These two need bytes to be left. A step stays within one range. */
struct device *route_device(const struct route *route, struct rpc_call *call);
struct range route_step(struct route *route, uint64_t most_bytes);

/* Two long routes count as overlapping, since it would take too long to find out. */
bool routes_may_overlap(const struct route *first, const struct route *second);
