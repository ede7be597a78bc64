/* The Write and Read streams, which carry the bytes of ranges in chunks. */
#pragma once

#include "client/src/base/remote_range.h"
#include "client/src/calls/transport/channels.h"

/* What one stream moves. The ranges are on one server, and each has host memory. */
struct bulk_copy {
    enum direction direction;
    const struct remote_range *ranges;
    size_t count;                     /* For a read, at most MAX_BATCH_ITEMS. */
    const _Atomic bool *is_cancelled; /* Or NULL. Setting it ends the stream early. */
};

/* CANCELLED, if the copy is. */
gpupool_error *bulk_check_cancelled(const struct bulk_copy *copy);

/* Runs the stream once, from its start. The attempt tells what became of it. */
gpupool_error *bulk_run(const struct bulk_copy *copy, struct rpc_attempt *attempt);
