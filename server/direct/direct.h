/* The adapter for the direct protocol of common/rpc/direct/protocol.h. The gRPC server's listeners
 * accept its connections, and its own threads serve them. peer.h says which file does what. */
#pragma once

#include "common/rpc/server.h"
#include "server/node/node.h"

struct direct;

/* It hooks itself into the config, whose `connections` and `report_connection` are set already.
 * After a failure, *out is NULL or needs stopping like any other. */
gpupool_error *direct_start(struct node *node, struct rpc_server_config *config,
                            struct direct **out);

/* These three take NULL. */

/* Once nothing is accepted any more: closes the connections, but gives their calls `grace`. */
void direct_begin_stop(struct direct *direct, uint64_t grace);
/* False if some calls still do not end, as with a driver that hangs. It can then not be freed. */
bool direct_await_stop(struct direct *direct);
/* Once the devices' threads have ended. */
void direct_free(struct direct *direct);
