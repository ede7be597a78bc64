#include "client/src/calls/transport/watch.h"

#include "common/units.h"

/* How long a watch looks for a still newer message behind the one that it has. */
#define BACKLOG_WAIT (2 * MILLISECOND)

/* What the connection has buffered while the caller was busy is skipped. */
static gpupool_error *receive_latest(struct watch_stream *watch, uint64_t deadline,
                                     struct rpc_buffer *out)
{
    struct rpc_buffer next;
    enum rpc_poll result = rpc_stream_poll(watch->stream, deadline, &next);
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
    return NULL;
}

/* It succeeds without a message if none has come by the deadline. */
static gpupool_error *attempt_next(struct watch_stream *watch,
                                   const PbWatchMemoryStatsRequest *request, uint64_t deadline,
                                   struct rpc_buffer *out)
{
    rpc_buffer_clear(out);
    watch->attempt = (struct rpc_attempt){0};
    if (!watch->stream)
        TRY(channel_open_stream(watch->server, CHANNEL_CONTROL, path_watch_memory_stats, request,
                                &watch->attempt, &watch->stream));
    TRY(receive_latest(watch, deadline, out));
    watch->attempt.is_answered = out->bytes != NULL;
    return NULL;
}

gpupool_error *watch_stream_next(struct watch_stream *watch,
                                 const PbWatchMemoryStatsRequest *request, uint64_t timeout,
                                 PbWatchMemoryStatsResponse **out)
{
    struct server *server = watch->server;
    uint64_t deadline = add_ceiling(monotonic_ns(), timeout);
    struct call_context context = {.server = server, .channel = CHANNEL_CONTROL};
    struct retry retry = {0};
    struct rpc_buffer message = {0};
    gpupool_error *error;
    do {
        error = attempt_next(watch, request, deadline, &message);
        /* Without a vault, the daemon that the caller watched has gone. */
        watch->attempt.is_worth_repeating = false;
        context.deadline = min_u64(min_u64(deadline, retry_end_of_hope(server)),
                                   monotonic_ns() + server->client->timeout);
    } while (retry_again(&retry, &context, &watch->attempt, &error));

    bool is_in_gap = error && retry.missed_at && context.deadline == deadline;
    if (is_in_gap || (!error && !message.bytes)) {
        error_free(error);
        error = error_new(STATUS_DEADLINE_EXCEEDED, "no change was reported within %s",
                          format_duration(timeout).text);
    }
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
