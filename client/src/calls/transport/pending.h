/* A call that is safe to repeat, in steps, so that one thread can wait for many servers. It goes by
 * gRPC's control channel. */
#pragma once

#include "client/src/calls/transport/retry.h"

/* How long it waits for a daemon that has a vault, within its deadline. */
enum gap_patience {
    GAP_NOT_AWAITED,
    GAP_AWAITED_ONCE, /* Until retry_end_of_hope. */
    GAP_AWAITED,
};

struct pending_call {
    struct server *server; /* NULL unless it is under way. */
    const struct rpc_unary *call;
    uint64_t deadline;
    enum gap_patience patience;
    const struct address *address; /* Where the latest attempt went. */

    struct rpc_stream *stream; /* Of the attempt that is under way, if any. */
    struct retry retry;
    bool is_over;
    void *reply;
    gpupool_error *error; /* Of the latest attempt. */
};

/* The call and its request must last until the end. */
struct pending_call pending_call_begin(struct server *server, const struct rpc_unary *call,
                                       uint64_t deadline, enum gap_patience patience);
/* Waits no longer than `until`, and says whether the call is over. */
bool pending_call_wait(struct pending_call *pending, uint64_t until);
/* Once it is. */
gpupool_error *pending_call_end(struct pending_call *pending, void *out);

/* Ends it at once, over or not. */
void pending_call_abandon(struct pending_call *pending);

static inline bool pending_call_is_under_way(const struct pending_call *pending)
{
    return pending->server != NULL;
}

/* A thread can wait for only one thing at a time. So while several are under way, it waits this
 * long for one of them, and then collects those that have ended. */
#define PENDING_TURN (10 * MILLISECOND)
