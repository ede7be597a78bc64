/* The handles of a server's leases, from the reply that grants one to its end. */
#pragma once

#include "client/src/base/state.h"

/* ---- Without the lock ---- */

/* Makes the handle and has it renewed. Its TTL is counted from `asked_at`. */
gpupool_error *lease_adopt(struct server *server, size_t device,
                           const PbAcquireLeaseResponse *reply, uint64_t asked_at,
                           gpupool_lease **out);

/* Why it is lost, if that is known. It makes no call. */
gpupool_error *lease_check(const gpupool_lease *lease);

/* Both tell the server. The first destroys the handle, and the second only marks it lost. */
gpupool_error *lease_release(gpupool_lease *lease);
gpupool_error *lease_end(gpupool_lease *lease);
/* Destroys the handle of one that has a key, and leaves the lease as it is. */
gpupool_error *lease_detach(gpupool_lease *lease);

/* ---- With the lock held, which it drops while it unmaps ---- */

/* Destroys the handle and its blocks. It does not tell the server. */
void lease_destroy(gpupool_lease *lease);
