/* The tokens of leases. Whoever shows one is a guest of those leases. */
#pragma once

#include <string.h>

#include "server/core/tenant.h"

enum { TOKEN_HASH_BYTES = 32 };

/* All zero for a caller who is none. */
struct guest {
    uint64_t id;      /* It follows from the token, so it outlasts a restart. */
    uint64_t devices; /* A bit for the index of each device on which it has a lease. */
};

struct lease_token {
    uint8_t hash[TOKEN_HASH_BYTES];
    uint64_t guest_id, lease_id;
    uint32_t device_index;
    struct tenant *tenant;
};

/* Where the ledgers of all devices keep their tokens, for those who admit callers. */
struct token_store {
    /* It copies the model. A token serves one tenant, and one lease on each device. */
    gpupool_error *(*add)(struct token_store *self, const struct lease_token *model,
                          struct lease_token **out);
    /* Frees it. */
    void (*remove)(struct token_store *self, struct lease_token *token);
    /* 0 if the guest has none on the device. */
    uint64_t (*find_lease_id)(struct token_store *self, uint64_t guest_id, uint32_t device_index);
};

/* Never 0. */
static inline uint64_t guest_id_of(const uint8_t hash[TOKEN_HASH_BYTES])
{
    uint64_t id;
    memcpy(&id, hash, sizeof id);
    return id | 1;
}
