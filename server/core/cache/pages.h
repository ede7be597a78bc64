/* A tenant's pages, and the fragments and holes on them. */
#pragma once

#include "server/core/model.h"

/* NULL if the tenant has never used the cache here. */
struct tenant_cache *tenant_cache_find(const struct ledger *ledger, const struct tenant *tenant);
gpupool_error *tenant_cache_require(struct ledger *ledger, struct tenant_account *account,
                                    struct tenant_cache **out);
/* It must have no entry and no page left. */
void tenant_cache_free(struct tenant_cache *own);

/* Makes a page of a wholly free extent of the device heap's shared pool. */
gpupool_error *page_take(struct ledger *ledger, struct tenant_cache *own, struct interval extent,
                         struct cache_page **out);
/* From now on it takes no fragment. An empty one is gone at once. */
void page_begin_leaving(struct ledger *ledger, struct cache_page *page);

/* The page that has an address of the pool, or NULL; and the next in the order of addresses. */
struct cache_page *page_at(struct tenant_cache *own, uint64_t address);
struct cache_page *page_after(struct tenant_cache *own, struct cache_page *previous);
/* One that has no fragment, or NULL. It may miss one that is smaller than some hole. */
struct cache_page *page_find_empty(struct tenant_cache *own);

/* A stretch of the pool's addresses, of `most_bytes` if any hole has that much, or else of at least
 * `least_bytes`. It is empty if there is none. */
struct interval hole_find(struct tenant_cache *own, uint64_t least_bytes, uint64_t most_bytes);

/* Puts a fragment on such a stretch. NOT_FOUND if that is not all free. */
gpupool_error *fragment_place(struct tenant_cache *own, struct fragment *fragment,
                              struct interval where);
void fragment_unplace(struct ledger *ledger, struct fragment *fragment);
