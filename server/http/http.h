/* /metrics, /healthz and /readyz, on a thread of their own. */
#pragma once

#include "common/rpc/server.h"
#include "server/node/node.h"

struct http;

enum { HTTP_MAX_LISTENERS = 4 };

/* The sockets are non-blocking, listen, and stay the caller's. The metrics show gRPC's connections
 * beside its own. */
gpupool_error *http_start(struct node *node, const struct rpc_connections *grpc_connections,
                          const int *listeners, size_t count, struct http **out);

/* Offers it that many descriptors for connections, and gives the number that it will use. */
size_t http_set_room(struct http *http, size_t descriptors);

/* Takes NULL. */
void http_stop(struct http *http);
