/* The gRPC adapter as a whole: the method of each of the node's operations. */
#pragma once

#include "server/grpc/calls.h"

struct method_table {
    struct call_context context;
    struct rpc_method methods[OPERATION_COUNT + 1];
};

/* The config of a server of that node. The table must outlast the server. */
struct rpc_server_config methods_configure(struct method_table *table, struct node *node);
