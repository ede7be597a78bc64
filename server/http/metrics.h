/* The counters in Prometheus's text format. No label comes from a client, so none can grow. */
#pragma once

#include <stdio.h>

#include "common/rpc/server.h"
#include "server/node/node.h"

void metrics_write(struct node *node, const struct rpc_connections *grpc,
                   const struct rpc_connections *http, FILE *stream);
