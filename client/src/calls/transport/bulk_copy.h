/* What one Write or Read moves, by either transport. */
#pragma once

#include "client/src/base/remote_range.h"
#include "common/rpc/wire.h"

/* The ranges are on one server, and each has host memory. */
struct bulk_copy {
    enum direction direction;
    const struct remote_range *ranges;
    size_t count;                     /* At most MAX_BATCH_ITEMS. */
    const _Atomic bool *is_cancelled; /* Or NULL. Setting it ends the copy early. */
    const _Atomic bool *is_pointless; /* Or NULL. The same, for when another part has failed. */
    bool is_part; /* Of a larger copy, whose first part counts in the server's statistics. */
};

static inline bool bulk_is_cancelled(const struct bulk_copy *copy)
{
    return (copy->is_cancelled && *copy->is_cancelled) ||
           (copy->is_pointless && *copy->is_pointless);
}

/* CANCELLED, if the copy is. */
static inline gpupool_error *bulk_check_cancelled(const struct bulk_copy *copy)
{
    if (bulk_is_cancelled(copy))
        return error_new(STATUS_CANCELLED, "the transfer was cancelled");
    return NULL;
}

/* Takes the reply of a write that had so many bytes. */
static inline gpupool_error *bulk_check_written(const struct bulk_copy *copy, uint64_t size_bytes,
                                                PbWriteResponse *reply)
{
    bool is_whole = reply->written_bytes == size_bytes;
    wire_free(reply);
    if (is_whole)
        return NULL;
    TRY(bulk_check_cancelled(copy));
    return bad_reply(copy->ranges->server, "counts the wrong number of written bytes");
}
