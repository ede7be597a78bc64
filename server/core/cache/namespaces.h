/* A tenant's namespaces. One exists for as long as it has an entry. */
#pragma once

#include "server/core/model.h"

/* Both pass over those that are cleared. `own` may be NULL. */
struct cache_namespace *namespace_find(struct tenant_cache *own, const char *name);
struct cache_namespace *namespace_after(struct ledger *ledger, struct scope scope, uint64_t id);

/* Finds or makes it, and gives a reference. The error is LIMIT_EXCEEDED if there are too many. */
gpupool_error *namespace_retain(struct ledger *ledger, struct tenant_cache *own, const char *name,
                                struct cache_namespace **out);
void namespace_release(struct ledger *ledger, struct cache_namespace *name_space);

/* Its entries count as gone at once, and their room comes back as a chore. */
void namespace_clear(struct ledger *ledger, struct cache_namespace *name_space);
/* The next stored entry of one that is cleared, or NULL. */
struct cache_entry *namespace_next_to_sweep(struct cache_namespace *name_space);
