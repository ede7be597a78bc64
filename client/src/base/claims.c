#include "client/src/base/claims.h"

void claims_add(gpupool_lease *lease, struct claim *claim)
{
    INVARIANT(client_is_locked(lease->server->client));
    LIST_INSERT_HEAD(&lease->claims, claim, in_lease);
}

void claims_remove(gpupool_lease *lease, struct claim *claim)
{
    INVARIANT(client_is_locked(lease->server->client));
    LIST_REMOVE(claim, in_lease);
}

bool claims_have(const gpupool_lease *lease, uint64_t allocation_id)
{
    INVARIANT(client_is_locked(lease->server->client));
    const struct claim *claim;
    LIST_FOREACH (claim, &lease->claims, in_lease)
        if (ids_find(claim->ids, allocation_id))
            return true;
    return false;
}
