/* One connection of the direct protocol, on which the calling thread does its own I/O, and waits.
 * One thread at a time has it. */
#pragma once

#include "common/rpc/client.h"
#include "common/rpc/direct/link.h"
#include "common/rpc/direct/protocol.h"
#include "common/rpc/direct/spin.h"

struct direct_connection {
    /* Fixed once it is made. */
    const struct rpc_peer *peer;
    const struct address *address; /* The peer's at that time. */
    uint64_t served_calls;         /* As in the daemon's hello. */
    uint64_t pem_version;          /* 0 unless it shows a client certificate. */
    char *token;                   /* The one that it showed, or NULL. */

    struct spin spin;

    /* Of the call under way. With no deadline, each wait may take as long as the patience. */
    uint64_t deadline, patience;
    const _Atomic bool *is_given_up; /* As in struct rpc_attempt. */
    bool has_timed_out, was_given_up;
    bool is_left_behind; /* The server has moved away from its address. */

    struct link link;
};

/* Takes the socket, even if it gives NULL for lack of memory. */
struct direct_connection *direct_connection_new(int fd, const struct rpc_peer *peer,
                                                const struct address *address);
/* Once the socket has connected. It lets a receive sleep for a short time. */
bool direct_allow_naps(struct direct_connection *connection);
/* Takes NULL. */
void direct_connection_free(struct direct_connection *connection);

/* Each of these is false if the connection has ended, the server has moved, the caller has given
 * up, or time has run out. */

bool direct_await_socket(struct direct_connection *connection, short events);
/* The last bytes of a call need a flush. */
bool direct_send(struct direct_connection *connection, const void *bytes, size_t size,
                 bool is_last);
bool direct_flush(struct direct_connection *connection);
bool direct_receive(struct direct_connection *connection, void *target, size_t size);
/* Likewise for several buffers, as link.h takes them. They use the list up. */
bool direct_send_parts(struct direct_connection *connection, struct iovec *parts, size_t count,
                       bool is_last);
bool direct_receive_parts(struct direct_connection *connection, struct iovec *parts, size_t count);

/* Receives what has come already, and returns how much that is. */
size_t direct_receive_now(struct direct_connection *connection, void *target, size_t size);

/* Why one of those was false. */
gpupool_error *direct_explain_failure(const struct direct_connection *connection);
