/* What makes a gRPC call a caller of the node's operations: its transport, its admission and its
 * session. */
#pragma once

#include "common/rpc/server.h"
#include "server/node/caller.h"

/* The context of every call. */
struct call_context {
    struct node *node;
    /* Each operation's method is at its index. Any that follow are older paths of reflection. */
    const struct rpc_method *methods;
};

/* Sets the context, the guard, and the hooks that count calls and let them into sessions. */
void calls_configure(struct call_context *context, struct rpc_server_config *config);

/* For a handler. The request is NULL for a stream of them. */
struct caller caller_of(struct rpc_call *call, const void *request);
