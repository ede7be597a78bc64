/* Whether and when a call that failed is sent again. Every kind of call asks here, without the
 * lock.
 *
 * - A call whose connection was at fault is sent again at once, a few times.
 * - A daemon that has a vault comes back with all its state, so the time without it is only a gap.
 *   A call that misses such a daemon waits for it, and is sent again until its deadline.
 *
 * Whoever asks must make sure that sending it again does no harm. */
#pragma once

#include "client/src/calls/transport/bulk_copy.h"
#include "client/src/calls/transport/channels.h"

/* How a call is made. The calls that prepare it use the same channel, since another may be
 * stalled, and share its deadline. */
struct call_context {
    struct server *server;
    enum channel channel;
    uint64_t deadline;
    bool may_wait;                /* For an earlier call that is still running. */
    const struct bulk_copy *copy; /* Or NULL. If it is cancelled, a gap is not waited out. */
};

/* What has become of a call's attempts so far. It starts as zeros. */
struct retry {
    unsigned quick_count; /* Failures in a row that were not due to a gap. */
    unsigned miss_count;  /* Those that were. */
    uint64_t missed_at;   /* When the latest attempt failed, if it was. Otherwise 0. */
    uint64_t due_at;      /* The earliest time for the next look for the daemon. */
};

/* Takes the outcome of an attempt, and waits until another is worth making. If it gives true it has
 * freed the error. Otherwise *error is the call's result. A client that closes ends the wait. */
bool retry_again(struct retry *retry, const struct call_context *context,
                 const struct rpc_attempt *attempt, gpupool_error **error);

/* The same in two steps, for a thread that has other servers to see to. After true from the first,
 * the second waits no longer than `until`, and tells whether the next attempt is due. */
bool retry_is_wanted(struct retry *retry, struct server *server, const struct rpc_attempt *attempt,
                     const gpupool_error *error);
bool retry_await(struct retry *retry, struct server *server, uint64_t until);

/* Until when a gap is worth a wait that holds up other things: one timeout from its start. So a
 * daemon that has gone for good costs that time only once. */
uint64_t retry_end_of_hope(const struct server *server);

/* Adds to the latest error that the gap was waited for in vain. */
gpupool_error *retry_explain(const struct server *server, gpupool_error *error);

/* Makes a unary call that is safe to repeat. */
gpupool_error *retry_call(const struct call_context *context, const struct rpc_unary *call,
                          void *out);
