/* Makes a direct connection: the socket, TLS, the hellos and the ring. */
#pragma once

#include "client/src/calls/transport/direct/connection.h"

enum dial_result {
    DIAL_CONNECTED,
    DIAL_NOBODY,    /* Nothing listens at the address, or the server has left it. */
    DIAL_FAILED,    /* This time. */
    DIAL_ONLY_GRPC, /* What answered is a proxy, or a daemon without this protocol. */
};

/* Whether it is plain by `deadline` that nothing listens. That costs far less than a call. */
bool direct_finds_nobody(const struct rpc_peer *peer, uint64_t deadline);

/* The token may be NULL. */
enum dial_result direct_dial(const struct rpc_peer *peer, const char *token, uint64_t deadline,
                             struct direct_connection **out);
