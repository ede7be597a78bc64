/* The stream on which a server reports a device's counters as they change. */
#pragma once

#include "client/src/calls/transport/retry.h"

struct watch_stream {
    struct server *server;
    struct rpc_stream *stream; /* NULL until the first reading, and after a failure. */
    struct rpc_attempt attempt;
};

/* Waits for a reading and gives the newest, for wire_free. If the stream is not open, it first
 * opens it with the request. In a gap nothing changes, until the gap has lasted the client's
 * timeout.
 */
gpupool_error *watch_stream_next(struct watch_stream *watch,
                                 const PbWatchMemoryStatsRequest *request, uint64_t timeout,
                                 PbWatchMemoryStatsResponse **out);
void watch_stream_close(struct watch_stream *watch);
