/* A thread that serves some of the direct connections. Of those that have something to do, the
 * tenants take turns. It never waits for a client or a driver, and it sleeps while there is no
 * work. */
#pragma once

#include "common/rpc/direct/spin.h"
#include "server/direct/inbox.h"

struct loop {
    /* Fixed from the start. */
    struct direct_context *context;
    uv_thread_t thread;
    int epoll;

    struct inbox inbox;
    _Atomic size_t peer_count; /* Also those that are still in the inbox. */

    /* For its own thread. */
    LIST_HEAD(, peer) peers;
    LIST_HEAD(, peer) awake; /* Those whose rings it watches. */
    struct fair_queue ready;
    struct spin spin;
    struct interrupter interrupter;
    uint64_t now, polled_at;
    uint64_t tick_at; /* 0 while no peer needs a tick. */
    uint64_t review_count;
    bool knows_of_stop;
};

/* After a failure there is nothing to destroy. */
gpupool_error *loop_start(struct loop *loop, struct direct_context *context);

/* From any thread. Takes the connection, unless it gives false for lack of memory. */
bool loop_add(struct loop *loop, struct connection_table *table, struct connection *connection);

/* Once the context has a stop_deadline, the thread ends with its last peer. False if that has not
 * happened by `deadline`. */
bool loop_join(struct loop *loop, uint64_t deadline);

/* Once no thread can wake it any more. */
void loop_destroy(struct loop *loop);
