/* Ends all of a client's leases at once, and with them the calls that it has left in doubt. */
#pragma once

#include "client/src/base/state.h"

/* Without the lock. It tells the servers, and marks the leases lost. The handles stay valid. Where
 * host memory or a server fails, the leases are left to run out. */
void release_all_leases(gpupool_client *client, uint64_t timeout);
