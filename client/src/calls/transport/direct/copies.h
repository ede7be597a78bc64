/* Writes and reads by the direct protocol. Their bytes go straight between the caller's memory and
 * the connection, and neither end waits for an acknowledgement, so only TCP limits what is in
 * flight. */
#pragma once

#include "client/src/calls/transport/bulk_copy.h"
#include "client/src/calls/transport/direct/pool.h"

/* Runs the copy once, from its start, and puts the result in *out_error. False, and nothing has
 * been sent, if it must go through gRPC. */
bool direct_copy(struct direct_pool *pool, const struct bulk_copy *copy,
                 struct rpc_attempt *attempt, gpupool_error **out_error);
