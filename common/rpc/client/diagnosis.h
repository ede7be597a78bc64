/* What to make of a status that no gpupool server wrote. */
#pragma once

#include "common/rpc/client/connection.h"

/* After a failed handshake it may look at the server's certificate, until `deadline` at most. */
gpupool_error *diagnose(const struct rpc_peer *peer, grpc_status_code code, const char *text,
                        uint64_t deadline);
