/* The calls of the cache: by the direct protocol where that can be had, and otherwise through
 * gRPC. They need no order, so they are outside any session. */
#pragma once

#include "client/src/calls/transport/channels.h"
#include "client/src/calls/transport/key_call.h"

/* Makes the call once. The attempt tells what became of it. After a failure all its items are
 * misses. A put or a get runs out of time only if it makes no progress. */
gpupool_error *keys_call_once(const struct key_call *call, struct rpc_attempt *attempt);
