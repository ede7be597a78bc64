/* What `gpupool run` tells a process. GPUPOOL_LEASES has the leases under which it takes its own.
 * GPUPOOL_VAULTS has the instance ids of those leases' daemons, if they have a vault. */
#pragma once

#include "client/src/base/state.h"

struct parents {
    uint64_t ids[MAX_POSSIBLE_PARENTS];
    size_t count;
};

/* Those on one server, even if it has moved since, or on any if it is NULL. */
gpupool_error *parents_on(const struct server *server, struct parents *out);

gpupool_error *parents_check_vaults(void);
/* The instance id of the daemon that had that address and a vault, or 0. */
uint64_t parents_vault_at(const struct address *address);
/* With the lock held: whether the client has no server for one of those daemons. */
bool parents_lack_server(const gpupool_client *client);
