/* Writes and reads: by the direct protocol where that can be had, and otherwise as gRPC's streams,
 * which carry the bytes in chunks. */
#pragma once

#include "client/src/calls/transport/bulk_copy.h"
#include "client/src/calls/transport/channels.h"

/* Runs the copy once, from its start. The attempt tells what became of it. */
gpupool_error *bulk_run(const struct bulk_copy *copy, struct rpc_attempt *attempt);
