/* How the cache gives way: entries to their tenant's quota, and pages to whoever needs memory. */
#pragma once

#include "server/core/model.h"

/* What the tenant's quota leaves for its entries. */
uint64_t cache_quota_bytes(const struct tenant_cache *own);
/* Whether its entries, with so many more bytes, pass that or its share of the host's memory. */
bool cache_is_over_allowance(const struct ledger *ledger, const struct tenant_cache *own,
                             uint64_t more_bytes);

/* Each is false if it found nothing. The first takes an entry of a cleared namespace. */
bool cache_sweep_one(struct ledger *ledger, struct tenant_cache *own);
bool cache_evict_one(struct ledger *ledger, struct tenant_cache *own);

/* After the account has taken more of its quota. A few entries go at once, and the rest as a chore.
 */
void cache_yield_to_account(struct ledger *ledger, struct tenant_account *account);

/* Chores are evictions that may be too many for one hold of the lock: those of cleared namespaces,
 * and of tenants that are over their allowance. This does some, and keeps has_chores up to date. */
void cache_do_chores(struct ledger *ledger);
/* A few times a second: notices lowered quotas, and gives back the pages that have stayed empty. */
void cache_tidy(struct ledger *ledger);

/* Has the tenant's least useful page begin to leave, and gives its start and size. It is empty if
 * the tenant has none that is not leaving already. */
struct interval cache_give_up_page(struct ledger *ledger, struct tenant_cache *own);
/* Evicts some of what is on that page. False once all has been, though pins may still keep it. */
bool cache_vacate_page(struct ledger *ledger, struct tenant_cache *own, uint64_t start);

/* Those two in one go, on the largest tenants, until pages of `bytes` are leaving. */
void cache_shrink(struct ledger *ledger, uint64_t bytes);
/* Evicts everything, and has every page leave. */
void cache_clear(struct ledger *ledger);
/* No transfer may be under way. */
void cache_destroy(struct ledger *ledger);
