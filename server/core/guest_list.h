/* The tokens of leases, on all devices. Whoever shows one is a guest of those leases.
 *
 * The ledgers keep the list up to date, and admission reads it without a device's lock. It has a
 * lock of its own, under which nothing else is taken. */
#pragma once

#include <pthread.h>

#include "common/tree.h"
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
    RB_ENTRY(lease_token) in_list;
};

struct guest_list {
    pthread_mutex_t lock;
    RB_HEAD(lease_tokens, lease_token) tokens;
    _Atomic uint64_t removal_count;
};

#define EMPTY_GUEST_LIST ((struct guest_list){.lock = PTHREAD_MUTEX_INITIALIZER})

/* Never 0. */
uint64_t guest_id_of(const uint8_t hash[TOKEN_HASH_BYTES]);

/* It copies the model. A token serves one tenant, and one lease on each device. */
gpupool_error *guest_list_add(struct guest_list *list, const struct lease_token *model,
                              struct lease_token **out);
/* Frees it. */
void guest_list_remove(struct guest_list *list, struct lease_token *token);

/* Gives the tenant, or NULL if no lease has the token. */
struct tenant *guest_list_identify(struct guest_list *list, const uint8_t hash[TOKEN_HASH_BYTES],
                                   struct guest *out);
/* 0 if the guest has none on the device. */
uint64_t guest_list_lease_id(struct guest_list *list, uint64_t guest_id, uint32_t device_index);
