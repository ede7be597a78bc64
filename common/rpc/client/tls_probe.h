/* gRPC reports a wrong CA like an expired certificate, and a refused client like a server that
 * died. So a second handshake, which sends nothing and is always broken off, fetches the server's
 * certificates. They only ever choose the words of an error. */
#pragma once

#include "common/rpc/client.h"

/* The server's certificates as PEM text from malloc, or NULL if it showed none by the deadline. */
char *tls_probe_fetch_chain(const struct rpc_peer *peer, uint64_t deadline);
