#include "client/src/memory/stream.h"

#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"
#include "client/src/memory/parts.h"

static gpupool_error *explain(const struct remote_range *ranges, size_t count, gpupool_error *error)
{
    if (!error)
        return NULL;
    uint64_t storage[MAX_BATCH_ITEMS];
    struct ids leases = {storage, 0};
    for (size_t i = 0; i < count && leases.count < MAX_BATCH_ITEMS; i++)
        ids_append(&leases, ranges[i].lease_id);
    return explain_lost_lease(ranges->server, leases.items, leases.count, error);
}

/* The copy may have any number of ranges. */
static gpupool_error *run_in_batches(struct bulk_copy copy)
{
    struct server *server = copy.ranges->server;
    TRY(server_flush_frees(server));
    for (size_t left = copy.count; left > 0; left -= copy.count) {
        copy.count = min_u64(left, MAX_BATCH_ITEMS);
        TRY(bulk_check_cancelled(&copy));
        TRY(server_copy(server, &copy));
        copy.ranges += copy.count;
    }
    return NULL;
}

static gpupool_error *run_part(const struct part *part, void *state)
{
    struct bulk_copy copy = *(const struct bulk_copy *)state;
    struct remote_range range = part_of(*copy.ranges, part);
    copy.ranges = &range;
    copy.is_pointless = part->is_pointless;
    copy.is_part = part->index > 0;
    return run_in_batches(copy);
}

gpupool_error *stream_ranges(enum direction direction, const struct remote_range *ranges,
                             size_t count, const _Atomic bool *is_cancelled)
{
    INVARIANT(count > 0);
    struct bulk_copy copy = {direction, ranges, count, .is_cancelled = is_cancelled};
    /* Several ranges may overlap, and must then be copied in their order. */
    size_t part_count = count == 1 ? parts_choose_count(ranges->server, ranges->size_bytes) : 1;
    if (part_count > 1)
        return explain(ranges, count, parts_run(part_count, run_part, &copy));
    return explain(ranges, count, run_in_batches(copy));
}

gpupool_error *stream_piece(enum direction direction, const struct remote_range *range,
                            bool is_first, const _Atomic bool *is_cancelled)
{
    struct bulk_copy copy = {direction, range, 1, .is_cancelled = is_cancelled,
                             .is_part = !is_first};
    return explain(range, 1, run_in_batches(copy));
}
