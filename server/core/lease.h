/* A lease from its grant to its end. */
#pragma once

#include "server/core/model.h"

struct lease_terms {
    struct tenant *tenant; /* NULL for the parent's. */
    struct scope scope;
    struct labels *labels;
    uint64_t ttl, limit_bytes, parent_id;
    uint64_t reserve_bytes;       /* In whole granules. */
    uint64_t pool_base, pool_key; /* For the reservation's pool. */
    bool is_external;
    const char *key;           /* NULL or empty for none. */
    const uint8_t *token_hash; /* Or NULL. It needs a reservation, and no limit_bytes. */
    uint64_t id;               /* Of one that is being restored. It must be unused. */
};

/* A reservation must lack nothing, and the room must have been made. */
gpupool_error *lease_acquire(struct ledger *ledger, const struct lease_terms *terms,
                             struct lease **out);
/* Gives the lease that has the terms' key, if there is one. It must have their other terms too. */
gpupool_error *lease_find_by_key(struct ledger *ledger, const struct lease_terms *terms,
                                 struct lease **out);
/* Only live leases are found. A guest sees its token's lease in a list, but cannot find it. */
struct lease *lease_find(struct ledger *ledger, struct scope scope, uint64_t id);
/* That of the lease with its token, or 0. */
uint64_t lease_id_of_guest(const struct ledger *ledger, uint64_t guest_id);
struct lease *lease_after(struct ledger *ledger, struct scope scope, uint64_t id);
gpupool_error *lease_require(struct ledger *ledger, struct scope scope, uint64_t id,
                             struct lease **out);
/* On all heaps. */
struct usage lease_usage(const struct lease *lease);
/* Adds an allocation to the lease's figures, or takes it out, while the lease has no hold on it. */
void lease_count_in(struct lease *lease, const struct allocation *allocation,
                    enum ledger_change change);
void lease_renew(struct ledger *ledger, struct lease *lease);
/* Ends its children too. Its allocations count as freed at once. Their memory returns through
 * lease_reclaim. */
void lease_end(struct ledger *ledger, struct lease *lease);
/* Ends it against its owner's will, and records why. It takes the error. */
void lease_lose(struct ledger *ledger, struct lease *lease, enum lease_fate fate,
                gpupool_error *why);
/* Retires up to `most` allocations of ended leases, so that no call holds the lock for long. */
void lease_reclaim(struct ledger *ledger, uint64_t most);

static inline uint64_t lease_reserve_bytes(const struct lease *lease)
{
    if (!lease->reservation || lease->parent)
        return 0;
    return lease->reservation->size_bytes;
}

static inline uint64_t lease_guest_id(const struct lease *lease)
{
    return lease->reservation ? lease->reservation->guest_id : 0;
}

/* Whether it, or its parent, has a token. */
static inline bool lease_is_confined(const struct lease *lease)
{
    return lease_guest_id(lease) != 0;
}
