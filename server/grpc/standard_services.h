/* The handlers of reflection and health, which only gRPC serves. */
#pragma once

#include "common/messages.h"
#include "server/grpc/calls.h"

void handle_reflect(struct rpc_call *call, const void *message);
void handle_check_health(struct rpc_call *call, const void *message);
void handle_watch_health(struct rpc_call *call, const void *message);
