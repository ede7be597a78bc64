/* The cache's puts and gets by the direct protocol. As in a copy, their bytes go straight between
 * the caller's memory and the connection. */
#pragma once

#include "client/src/calls/transport/direct/pool.h"
#include "client/src/calls/transport/key_call.h"

/* Makes the call once, and puts the result in *out_error. False, and nothing has been sent, if it
 * must go through gRPC. */
bool direct_move_values(struct direct_pool *pool, const struct key_call *call,
                        struct rpc_attempt *attempt, gpupool_error **out_error);
