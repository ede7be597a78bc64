/* The client's TLS handshake on a direct connection. */
#pragma once

#include "client/src/calls/transport/direct/connection.h"

/* False if it fails for any reason. gRPC then has its try, and explains what is wrong. */
bool direct_shake_hands(struct direct_connection *connection, const struct rpc_peer *peer);
