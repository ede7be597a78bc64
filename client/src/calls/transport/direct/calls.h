/* Unary calls by the direct protocol. */
#pragma once

#include "client/src/calls/transport/direct/pool.h"

/* Like rpc_call_once, whose result goes to *out_error. False, and nothing has been sent, if the
 * call must go through gRPC. */
bool direct_call_once(struct direct_pool *pool, const struct rpc_unary *call, uint64_t deadline,
                      struct rpc_attempt *attempt, void *out, gpupool_error **out_error);
