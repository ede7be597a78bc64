/* Renews one server's leases in the background. Only the server's answer makes a lease lost. */
#pragma once

#include "client/src/base/state.h"

/* With the lock held: has the renewal thread renew a lease that is in the server's list. */
gpupool_error *renew_start(gpupool_lease *lease);

/* Without the lock. Takes the result of a call under these leases, and passes it on. If it tells of
 * a lost lease, this finds out which and why, and marks that handle. */
gpupool_error *explain_lost_lease(struct server *server, const uint64_t *lease_ids, size_t count,
                                  gpupool_error *error);
