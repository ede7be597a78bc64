/* Memory that may be evicted, and the choice among it. Its owner, such as a name, embeds a `struct
 * evictable` and says when that is unused. From then on it counts as room, and a request that lacks
 * room can have it evicted.
 *
 * What is evicted is first chosen, and the request is tried on a copy of the ledger as it would be
 * afterwards (dry_run.h). So nothing goes for a request that would fail anyway. */
#pragma once

#include "server/core/ledger.h"

/* Who asks for room. */
struct demand {
    const struct alloc_batch *batch; /* It has this, with nothing placed, */
    const struct lease_terms *terms; /* or else these, with a reservation. */
};

/* Some of the unused evictables, for one demand. */
struct choice {
    struct tenant_account *account;
    const struct reservation *reservation; /* What the demand could draw on. */
    bool is_confined;                      /* It can use no other memory. */
    /* For each lack, those are chosen that help with it and whose last use is no later. */
    uint64_t last_uses[LACK_COUNT];
};

/* Counts its allocations against the tenant's limit, until evictable_end. It starts out in use. */
gpupool_error *evictable_begin(struct evictable *evictable);
/* Its place in the order of eviction comes from the last time that it `was_used`. */
void evictable_review(struct ledger *ledger, struct evictable *evictable, bool is_unused,
                      bool was_used);
void evictable_end(struct ledger *ledger, struct evictable *evictable);

static inline bool ledger_has_evictables(const struct ledger *ledger)
{
    return !RB_EMPTY(&ledger->evictables);
}

/* An empty one. */
gpupool_error *choice_init(struct ledger *ledger, struct demand demand, struct choice *out);
/* The one after `previous`, or the first; the longest unused first. A NULL choice is all. */
struct evictable *choice_next(struct ledger *ledger, const struct choice *choice,
                              struct evictable *previous);
size_t choice_count(struct ledger *ledger, const struct choice *choice);
/* How many that are not chosen help with any of the lacks, and were last used before `before`. */
size_t choice_count_rest(struct ledger *ledger, const struct choice *choice, unsigned lacks,
                         uint64_t before);
/* Adds the longest unused `count` of those, and returns the last use of the last. */
uint64_t choice_widen(struct ledger *ledger, struct choice *choice, unsigned lacks, size_t count);
void choice_evict(struct ledger *ledger, const struct choice *choice, struct demand demand);
