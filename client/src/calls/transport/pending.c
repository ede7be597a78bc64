#include "client/src/calls/transport/pending.h"

static void begin_attempt(struct pending_call *pending)
{
    error_free(pending->error);
    pending->address = pending->server->address;
    pending->stream = rpc_call_begin(channels_grpc(pending->server, CHANNEL_CONTROL), pending->call,
                                     pending->deadline);
    pending->error = pending->stream ? NULL : error_no_memory();
    pending->is_over = !pending->stream;
}

static void end_attempt(struct pending_call *pending)
{
    struct rpc_attempt attempt = {0};
    pending->error = rpc_call_end(pending->stream, pending->call, &attempt, &pending->reply);
    pending->stream = NULL;
    pending->is_over = !retry_is_wanted(&pending->retry, pending->server, &attempt, pending->error);
    /* A connection that had been in use says nothing about the daemon that is there now. */
    if (attempt.is_worth_repeating && pending->retry.miss_count == 1)
        pending->retry.missed_at = 0;
}

/* After this it makes no new attempt. */
static uint64_t last_chance(const struct pending_call *pending)
{
    if (!pending->retry.missed_at || pending->patience == GAP_AWAITED)
        return pending->deadline;
    if (pending->patience == GAP_AWAITED_ONCE)
        return min_u64(pending->deadline, retry_end_of_hope(pending->server));
    return 0;
}

struct pending_call pending_call_begin(struct server *server, const struct rpc_unary *call,
                                       uint64_t deadline, enum gap_patience patience)
{
    struct pending_call pending = {server, call, deadline, .patience = patience};
    begin_attempt(&pending);
    return pending;
}

bool pending_call_wait(struct pending_call *pending, uint64_t until)
{
    INVARIANT(pending_call_is_under_way(pending));
    while (!pending->is_over) {
        uint64_t limit = last_chance(pending);
        if (pending->stream) {
            if (!rpc_call_wait(pending->stream, until))
                break;
            end_attempt(pending);
        } else if (monotonic_ns() >= limit) {
            pending->error = retry_explain(pending->server, pending->error);
            pending->is_over = true;
        } else if (retry_await(&pending->retry, pending->server, min_u64(until, limit))) {
            begin_attempt(pending);
        } else if (until < limit) {
            break;
        }
    }
    return pending->is_over;
}

gpupool_error *pending_call_end(struct pending_call *pending, void *out)
{
    INVARIANT(pending->is_over);
    pending->server = NULL;
    if (out && !pending->error)
        *(void **)out = pending->reply;
    else
        wire_free(pending->reply);
    return pending->error;
}

void pending_call_abandon(struct pending_call *pending)
{
    if (pending->stream)
        rpc_stream_cancel(pending->stream);
    pending->is_over = true;
    error_free(pending_call_end(pending, NULL));
}
