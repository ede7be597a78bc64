#include "client/src/calls/transport/watch.h"

#include "common/units.h"

/* How long a watch looks for a still newer message behind the one that it has. */
#define BACKLOG_WAIT (2 * MILLISECOND)

/* What the connection has buffered while the caller was busy is skipped. */
static gpupool_error *receive_latest(struct watch_stream *watch, uint64_t timeout,
                                     struct rpc_buffer *out)
{
    struct rpc_buffer next;
    enum rpc_poll result = rpc_stream_poll(watch->stream, monotonic_ns() + timeout, &next);
    while (result == RPC_POLL_MESSAGE) {
        rpc_buffer_clear(out);
        *out = next;
        result = rpc_stream_poll(watch->stream, monotonic_ns() + BACKLOG_WAIT, &next);
    }
    if (result == RPC_POLL_ENDED) {
        struct rpc_stream *ended = watch->stream;
        watch->stream = NULL;
        TRY(rpc_stream_close(ended, NULL, NULL));
        return bad_reply(watch->server, "ends a watch without a reason");
    }
    if (!out->bytes)
        return error_new(STATUS_DEADLINE_EXCEEDED, "no change was reported within %s",
                         format_duration(timeout).text);
    return NULL;
}

gpupool_error *watch_stream_next(struct watch_stream *watch,
                                 const PbWatchMemoryStatsRequest *request, uint64_t timeout,
                                 PbWatchMemoryStatsResponse **out)
{
    if (!watch->stream)
        TRY(channel_open_stream(watch->server, CHANNEL_CONTROL, path_watch_memory_stats, request,
                                NULL, &watch->stream));
    struct rpc_buffer message = {0};
    gpupool_error *error = receive_latest(watch, timeout, &message);
    if (!error)
        error = rpc_buffer_unpack(&message, PB_TYPE(watch_memory_stats_response), out);
    rpc_buffer_clear(&message);
    return error;
}

void watch_stream_close(struct watch_stream *watch)
{
    if (watch->stream)
        rpc_stream_cancel(watch->stream);
    watch->stream = NULL;
}
