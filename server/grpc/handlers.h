/* The handler of each gRPC method. It decodes the request, calls one operation of server/node, and
 * encodes what that gives. The files here are named after the services. */
#pragma once

#include "common/messages.h"
#include "server/grpc/calls.h"

#define HANDLER(service, Rpc, rpc, permission, shape) \
    void handle_##rpc(struct rpc_call *call, const void *message);
RPC_LIST(HANDLER)

void handle_reflect(struct rpc_call *call, const void *message);
void handle_check_health(struct rpc_call *call, const void *message);
void handle_watch_health(struct rpc_call *call, const void *message);
