/* A thread that moves bytes between its connections' sockets and gRPC. The connections take turns,
 * and a peer's bytes go on only as far as the budget allows. */
#pragma once

#include "common/rpc/server/budget.h"

struct relay {
    /* Fixed from the start. */
    struct budget *budget;
    uv_thread_t thread;
    int epoll;
    int wake_signal; /* An eventfd. It has the relay try its waiting connections again. */

    _Atomic bool is_stopping;
    uv_mutex_t lock;
    struct http2_list arriving; /* Under the lock. */

    /* For its own thread. */
    struct http2_list connections;
    struct http2_list waiting; /* Those of them that wait for room in the budget. */
    struct http2_list ended;   /* Those that it closes at the end of this round. */
    uint8_t *in, *out;
    struct interrupter interrupter;
    uint64_t ticked_at;
};

gpupool_error *relay_start(struct relay *relay, struct budget *budget);

/* Takes the connection, from any thread. */
void relay_add(struct relay *relay, struct http2_connection *http2);

/* Closes its connections, and ends its thread. */
void relay_stop(struct relay *relay);

/* Once nobody can wake it any more. */
void relay_destroy(struct relay *relay);
