/* A server's direct connections. A call borrows one, so no call ever waits behind another.
 *
 * Whenever there is none to be had, for whatever reason, the call goes through gRPC. */
#pragma once

#include <pthread.h>

#include "client/src/calls/transport/direct/connection.h"

enum { MAX_POOLED_CONNECTIONS = 32 };

struct direct_pool {
    /* Fixed from the start. */
    const struct rpc_peer *peer;
    bool is_on, may_spin, may_send_token;

    pthread_mutex_t lock; /* It guards the rest, and nothing is taken under it. */
    struct direct_connection *idle[MAX_POOLED_CONNECTIONS]; /* The last used comes last. */
    size_t idle_count;
    size_t count;                 /* Also those that are lent, or being made. */
    uint64_t pause, paused_until; /* After a failure to connect. */
    bool is_only_grpc;            /* That is what the latest attempt found. */
};

void direct_pool_init(struct direct_pool *pool, const struct rpc_peer *peer, bool is_on,
                      bool may_spin);
void direct_pool_destroy(struct direct_pool *pool);

/* A connection that serves that call, or NULL. To make one it uses part of the time until
 * `deadline`, and leaves the rest for gRPC. */
struct direct_connection *direct_pool_take(struct direct_pool *pool, enum direct_call call,
                                           uint64_t deadline);

/* For a connection whose call has been answered. */
void direct_pool_give(struct direct_pool *pool, struct direct_connection *connection);
/* For any other, which it closes. */
void direct_pool_drop(struct direct_pool *pool, struct direct_connection *connection);

void direct_pool_close_idle(struct direct_pool *pool);
/* The server was away, so the failures to connect say nothing about the next attempt. */
void direct_pool_end_pause(struct direct_pool *pool);
