/* Finding room for a put: a hole, a new page, or an eviction. */
#pragma once

#include "server/core/model.h"

/* Whether a value could fit at all, so that nothing is evicted for one that cannot. */
bool cache_could_hold(struct ledger *ledger, struct tenant_cache *own, uint64_t size_bytes);

enum placing {
    PLACING_DONE,
    PLACING_AGAIN,      /* It has evicted for long enough. Let others have the lock first. */
    PLACING_NEEDS_PAGE, /* Only the device's thread can get one. */
    PLACING_FAILED,
};

/* Gives an unfinished entry its next fragment, which may hold less than the `left_bytes` of its
 * value. Unless it `may_ask` for a page, it makes do with those that its tenant has. */
enum placing entry_find_room(struct ledger *ledger, struct cache_entry *entry,
                             struct fragment **last, uint64_t left_bytes, bool may_ask);

/* ---- For the device's thread, which gets pages ---- */

/* Makes pages of the pool's wholly free extents until they have `bytes`, and gives what they have.
 */
gpupool_error *cache_take_spares(struct ledger *ledger, struct tenant_cache *own, uint64_t bytes,
                                 uint64_t *out_taken_bytes);
/* Plans new extents for that, as far as the driver and the cache's limit have room. */
gpupool_error *cache_plan_spares(struct ledger *ledger, uint64_t bytes, struct plan *out);

/* When there is no more memory: the tenant who is to give a page up for this one, or NULL. That is
 * one who has more than an equal share, or the tenant itself if its holes are many but small. */
struct tenant_cache *cache_find_donor(struct ledger *ledger, struct tenant_cache *own);
/* It got no page, and is not to ask again for a while. */
void cache_note_refusal(struct ledger *ledger, struct tenant_cache *own);
