/* A thread that accepts connections, makes their TLS handshakes and gives them to a protocol. The
 * handshakes are made here so that they never hold up a connection that is being served. Nothing in
 * this folder knows gRPC. */
#pragma once

#include "common/rpc/listener/connection_table.h"
#include "common/rpc/listener/tls.h"

/* What serves a connection once its handshake is over. */
struct protocol {
    /* Runs on the acceptor's thread. It takes the connection and gives 0, or else leaves it and
     * gives the errno of what the process lacks. */
    int (*serve)(void *context, struct connection *connection);
    void *context;
};

/* It starts zeroed. */
struct acceptor {
    /* Fixed from the start. */
    struct connection_table *table;
    struct tls_server *tls;
    struct protocol protocol;
    struct listening_socket {
        int fd;
        bool is_tcp;
    } listeners[RPC_MAX_LISTENERS];
    size_t listener_count;
    int stop_signal, epoll;

    /* For whoever starts and stops it. */
    uv_thread_t thread;
    bool is_running;

    /* For its own thread. */
    struct interrupter interrupter;
    struct connection_list unserved; /* All that it owns, the oldest first. */
    struct connection_list ready;    /* Those of them that wait for their turn. */
    size_t next_listener;
    uint64_t paused_until;
    uint64_t failed_at; /* When the process last lacked something, or 0 once that is over. */
};

/* Before the start. */
void acceptor_listen(struct acceptor *acceptor, int fd);

gpupool_error *acceptor_start(struct acceptor *acceptor, struct connection_table *table,
                              struct tls_server *tls, struct protocol protocol);

/* Closes the connections that it has not given away. It does nothing unless it is running. */
void acceptor_stop(struct acceptor *acceptor);
