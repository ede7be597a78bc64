#include "server/service/route.h"

#include <stdlib.h>

#include "server/service/check.h"

gpupool_error *route_decode(struct rpc_call *call, PbRange *const *ranges, size_t count,
                            bool are_targets, struct route *out)
{
    *out = (struct route){0};
    TRY(check_count("ranges", count, MAX_BATCH_ITEMS));
    if (!(out->ranges = calloc(count + 1, sizeof *out->ranges)))
        return error_no_memory();
    for (size_t i = 0; i < count; i++) {
        if (!ranges[i])
            return error_new(STATUS_INVALID_ARGUMENT, "the request lacks a range");
        struct range range = {ranges[i]->lease_id,   ranges[i]->allocation_id, ranges[i]->offset,
                              ranges[i]->size_bytes, viewer_of(call),          are_targets};
        TRY(device_check_range(service_device_of(rpc_call_context(call), range.lease_id), &range));
        if (range.size_bytes)
            out->ranges[out->count++] = range;
        out->left_bytes += range.size_bytes;
    }
    return NULL;
}

struct device *route_device(const struct route *route, struct rpc_call *call)
{
    return service_device_of(rpc_call_context(call), route->ranges[route->next].lease_id);
}

struct range route_step(struct route *route, uint64_t most_bytes)
{
    struct range step = route->ranges[route->next];
    uint64_t rest_bytes = step.size_bytes - route->offset;
    step.offset += route->offset;
    step.size_bytes = min_u64(rest_bytes, min_u64(most_bytes, route->left_bytes));
    route->left_bytes -= step.size_bytes;
    route->offset += step.size_bytes;
    if (step.size_bytes == rest_bytes) {
        route->next++;
        route->offset = 0;
    }
    return step;
}

bool routes_may_overlap(const struct route *first, const struct route *second)
{
    if (first->count * second->count > (size_t)MAX_PIECE_RANGES * MAX_PIECE_RANGES)
        return true;
    for (const struct range *a = first->ranges; a < first->ranges + first->count; a++)
        for (const struct range *b = second->ranges; b < second->ranges + second->count; b++)
            if (a->allocation_id == b->allocation_id && a->offset < b->offset + b->size_bytes &&
                b->offset < a->offset + a->size_bytes)
                return true;
    return false;
}
