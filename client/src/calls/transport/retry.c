#include "client/src/calls/transport/retry.h"

#include "client/src/calls/transport/direct/dial.h"
#include "client/src/calls/transport/direct/pool.h"
#include "client/src/calls/transport/moves.h"
#include "common/units.h"

/* The first may meet a dead direct connection, and the second, if it gets no new one, a dead one of
 * gRPC's. */
enum { MAX_QUICK_ATTEMPTS = 3 };

/* The pause between two looks for a daemon is a share of the gap so far, within these bounds. */
#define SHORTEST_PAUSE (10 * MILLISECOND)
#define LONGEST_PAUSE (100 * MILLISECOND)
enum { PAUSE_DIVISOR = 200 };

/* ---- Whether ---- */

/* A daemon refuses the sessions of the one before it. */
static bool is_missed(const struct rpc_attempt *attempt, const gpupool_error *error)
{
    if (attempt->is_answered)
        return attempt->session_id && error_is(error, STATUS_CANCELLED);
    return error_is(error, STATUS_UNAVAILABLE);
}

/* A daemon that dies in a handshake or in a frame can look like one that is set up wrongly. */
static bool may_be_missed(const struct rpc_attempt *attempt, const gpupool_error *error)
{
    return !attempt->is_answered &&
           (error_is(error, STATUS_TLS_FAILED) || error_is(error, STATUS_PROTOCOL_ERROR));
}

static uint64_t pause_in_gap(const struct server *server, uint64_t now)
{
    uint64_t began_at = server->gap_began_at;
    uint64_t pause = began_at ? subtract_floor(now, began_at) / PAUSE_DIVISOR : 0;
    return min_u64(max_u64(pause, SHORTEST_PAUSE), LONGEST_PAUSE);
}

static void note_miss(struct retry *retry, struct server *server, const struct rpc_attempt *attempt)
{
    uint64_t now = monotonic_ns();
    server->missed_at = now;
    if (!attempt->is_answered && !server->gap_began_at)
        server->gap_began_at = now;
    retry->quick_count = 0;
    retry->missed_at = now;
    /* The first may have met what was left of a gap that is long over. */
    retry->due_at = retry->miss_count++ ? now + pause_in_gap(server, now) : now;
}

bool retry_is_wanted(struct retry *retry, struct server *server, const struct rpc_attempt *attempt,
                     const gpupool_error *error)
{
    if (attempt->is_answered && server->gap_began_at)
        server->gap_began_at = 0;
    if (!error)
        return false;
    bool has_vault = server->has_vault;
    if (has_vault && is_missed(attempt, error)) {
        note_miss(retry, server, attempt);
        return true;
    }
    /* The call may have been too short for its silence to start a search. */
    if (!attempt->is_answered && error_is(error, STATUS_DEADLINE_EXCEEDED))
        moves_on_silence(server, UINT64_MAX);
    retry->missed_at = 0;
    bool may_do_better = attempt->is_worth_repeating ||
                         (attempt->is_answered && is_missed(attempt, error)) ||
                         (has_vault && may_be_missed(attempt, error));
    return may_do_better && ++retry->quick_count < MAX_QUICK_ATTEMPTS;
}

/* ---- When ---- */

static void sleep_until(uint64_t time)
{
    struct timespec end = to_timespec(time);
    while (monotonic_ns() < time)
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
}

static bool may_be_back(const struct retry *retry, struct server *server, uint64_t until)
{
    if (server_may_move(server))
        return moves_settle(server, retry->missed_at, until);
    return retry->miss_count == 1 || !direct_finds_nobody(channels_peer(server), until);
}

bool retry_await(struct retry *retry, struct server *server, uint64_t until)
{
    if (!retry->missed_at)
        return true;
    while (retry->due_at <= until) {
        sleep_until(retry->due_at);
        uint64_t now = monotonic_ns();
        retry->due_at = now + pause_in_gap(server, now);
        if (may_be_back(retry, server, min_u64(now + SHORTEST_PAUSE, until))) {
            direct_pool_end_pause(channels_direct_pool(server));
            return true;
        }
    }
    sleep_until(until);
    return false;
}

uint64_t retry_end_of_hope(const struct server *server)
{
    uint64_t began_at = server->gap_began_at;
    return began_at ? began_at + server->client->timeout : UINT64_MAX;
}

gpupool_error *retry_explain(const struct server *server, gpupool_error *error)
{
    uint64_t began_at = server->gap_began_at;
    if (!began_at || !error_is(error, STATUS_UNAVAILABLE))
        return error;
    uint64_t gap = round_down(subtract_floor(monotonic_ns(), began_at), MILLISECOND);
    gpupool_error *longer =
        error_new(STATUS_UNAVAILABLE, "%s (it has a vault, and has been away for %s)",
                  error->message, format_duration(gap).text);
    error_free(error);
    return longer;
}

/* ---- Both together ---- */

static bool is_cancelled(const struct call_context *context)
{
    return context->copy && bulk_is_cancelled(context->copy);
}

bool retry_again(struct retry *retry, const struct call_context *context,
                 const struct rpc_attempt *attempt, gpupool_error **error)
{
    struct server *server = context->server;
    if (!retry_is_wanted(retry, server, attempt, *error))
        return false;
    for (uint64_t now = monotonic_ns(); now < context->deadline; now = monotonic_ns()) {
        if (is_cancelled(context)) {
            error_free(*error);
            *error = bulk_check_cancelled(context->copy);
            return false;
        }
        if (retry->missed_at && server->client->is_closing)
            break;
        if (retry_await(retry, server, min_u64(now + SHORTEST_PAUSE, context->deadline))) {
            error_free(*error);
            *error = NULL;
            return true;
        }
    }
    *error = retry_explain(server, *error);
    return false;
}

gpupool_error *retry_call(const struct call_context *context, const struct rpc_unary *call,
                          void *out)
{
    struct retry retry = {0};
    struct rpc_attempt attempt;
    gpupool_error *error;
    do {
        attempt = (struct rpc_attempt){0};
        error = channel_call_once(context->server, context->channel, call, context->deadline,
                                  &attempt, out);
    } while (retry_again(&retry, context, &attempt, &error));
    return error;
}
