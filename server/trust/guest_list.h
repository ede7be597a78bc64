/* The tokens of leases, on all devices.
 *
 * The ledgers keep the list up to date, and admission reads it without a device's lock. It has a
 * lock of its own, under which nothing else is taken. */
#pragma once

#include <pthread.h>

#include "common/tree.h"
#include "server/core/tokens.h"

struct guest_list {
    struct token_store store; /* The ledgers' side. */
    pthread_mutex_t lock;
    RB_HEAD(listed_tokens, listed_token) tokens;
    _Atomic uint64_t removal_count;
};

void guest_list_init(struct guest_list *list);

/* Gives the tenant, or NULL if no lease has the token. */
struct tenant *guest_list_identify(struct guest_list *list, const uint8_t hash[TOKEN_HASH_BYTES],
                                   struct guest *out);
