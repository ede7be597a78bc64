#include "client/src/memory/stream.h"

#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"

static gpupool_error *explain(const struct remote_range *ranges, size_t count, gpupool_error *error)
{
    uint64_t storage[MAX_BATCH_ITEMS];
    struct ids leases = {storage, 0};
    for (size_t i = 0; i < count && leases.count < MAX_BATCH_ITEMS; i++)
        ids_append(&leases, ranges[i].lease_id);
    return explain_lost_lease(ranges->server, leases.items, leases.count, error);
}

static gpupool_error *run_streams(enum direction direction, const struct remote_range *ranges,
                                  size_t count, const _Atomic bool *is_cancelled)
{
    /* A write names its ranges as it goes. A read names them all in its request. */
    size_t most = direction == TO_DEVICE ? count : MAX_BATCH_ITEMS;
    TRY(server_flush_frees(ranges->server));
    for (size_t done = 0; done < count; done += most) {
        struct bulk_copy copy = {direction, ranges + done, min_u64(count - done, most),
                                 is_cancelled};
        TRY(bulk_check_cancelled(&copy));
        TRY(server_copy(ranges->server, &copy));
    }
    return NULL;
}

gpupool_error *stream_ranges(enum direction direction, const struct remote_range *ranges,
                             size_t count, const _Atomic bool *is_cancelled)
{
    INVARIANT(count > 0);
    gpupool_error *error = run_streams(direction, ranges, count, is_cancelled);
    if (error)
        return explain(ranges, count, error);
    return NULL;
}
