#include "server/core/cache/yield.h"

#include "server/core/cache/entries.h"
#include "server/core/cache/namespaces.h"
#include "server/core/cache/pages.h"
#include "server/core/cache/policy.h"

enum { EVICTED_AT_ONCE = 512 };
/* A put of a large value empties pages, and fills them a moment later. */
#define EMPTY_PAGE_STAYS SECOND

uint64_t cache_quota_bytes(const struct tenant_cache *own)
{
    const struct tenant *tenant = own->account->tenant;
    return tenant->is_configured ? subtract_floor(tenant->quota_bytes, own->account->used_bytes)
                                 : 0;
}

bool cache_is_over_allowance(const struct ledger *ledger, const struct tenant_cache *own,
                             uint64_t more_bytes)
{
    return own->taken_bytes + more_bytes > cache_quota_bytes(own) ||
           own->index_bytes >
               ledger->config.cache_index_bytes / max_u64(ledger->cache.holder_count, 1);
}

bool cache_sweep_one(struct ledger *ledger, struct tenant_cache *own)
{
    struct cache_namespace *cleared;
    /* One without stored entries stays only until its unfinished puts notice. */
    LIST_FOREACH (cleared, &own->cleared, in_cleared) {
        struct cache_entry *entry = namespace_next_to_sweep(cleared);
        if (entry) {
            entry_remove(ledger, entry);
            return true;
        }
    }
    return false;
}

bool cache_evict_one(struct ledger *ledger, struct tenant_cache *own)
{
    struct cache_entry *entry = policy_choose(&own->policy);
    if (entry)
        entry_evict(ledger, entry);
    return entry != NULL;
}

/* ---- Chores ---- */

/* False if there is none. Unlike a put, it ends unfinished entries too. */
static bool do_chore(struct ledger *ledger, struct tenant_cache *own)
{
    if (cache_sweep_one(ledger, own))
        return true;
    if (!cache_is_over_allowance(ledger, own, 0))
        return false;
    if (!cache_evict_one(ledger, own))
        entry_evict(ledger, TAILQ_FIRST(&own->unfinished));
    return true;
}

static void do_some_chores(struct ledger *ledger, struct tenant_cache *own)
{
    for (int count = 0; count < EVICTED_AT_ONCE; count++)
        if (!do_chore(ledger, own))
            return;
    ledger->cache.has_chores = true;
}

void cache_yield_to_account(struct ledger *ledger, struct tenant_account *account)
{
    if (account->cache && cache_is_over_allowance(ledger, account->cache, 0))
        do_some_chores(ledger, account->cache);
}

void cache_do_chores(struct ledger *ledger)
{
    struct tenant_cache *own;
    ledger->cache.has_chores = false;
    LIST_FOREACH (own, &ledger->cache.tenants, in_cache)
        do_some_chores(ledger, own);
}

void cache_tidy(struct ledger *ledger)
{
    struct tenant_cache *own;
    cache_do_chores(ledger);
    LIST_FOREACH (own, &ledger->cache.tenants, in_cache) {
        for (struct cache_page *page = page_after(own, NULL), *next; page; page = next) {
            next = page_after(own, page);
            if (page->used_bytes == 0 && page->empty_since + EMPTY_PAGE_STAYS <= ledger->now)
                page_begin_leaving(ledger, page);
        }
        if (own->policy.count == 0)
            policy_destroy(&own->policy);
    }
}

/* ---- Pages ---- */

/* An empty one, or that of the entry which is next in line. Whatever else is on it goes too, but
 * that is mostly of the same age. */
static struct cache_page *least_useful_page(struct tenant_cache *own)
{
    struct cache_page *page = page_find_empty(own);
    const struct cache_entry *next_in_line = page ? NULL : policy_choose(&own->policy);
    if (next_in_line)
        page = next_in_line->first.page;
    if (page && !page->is_leaving)
        return page;
    page = page_after(own, NULL);
    while (page && page->is_leaving)
        page = page_after(own, page);
    return page;
}

struct interval cache_give_up_page(struct ledger *ledger, struct tenant_cache *own)
{
    struct cache_page *page = least_useful_page(own);
    if (!page)
        return (struct interval){0};
    struct interval where = {page->start, page->start + page->size};
    page_begin_leaving(ledger, page);
    return where;
}

/* NULL if the page has left, or only pins keep it. */
static struct cache_entry *next_on_page(struct tenant_cache *own, uint64_t start)
{
    const struct cache_page *page = page_at(own, start);
    const struct fragment *fragment =
        page && page->is_leaving ? LIST_FIRST(&page->fragments) : NULL;
    while (fragment && fragment->entry->state == ENTRY_GONE)
        fragment = LIST_NEXT(fragment, in_page);
    return fragment ? fragment->entry : NULL;
}

bool cache_vacate_page(struct ledger *ledger, struct tenant_cache *own, uint64_t start)
{
    for (int count = 0; count < EVICTED_AT_ONCE; count++) {
        struct cache_entry *entry = next_on_page(own, start);
        if (!entry)
            return false;
        entry_evict(ledger, entry);
    }
    return true;
}

/* Returns the page's size, or 0 if there was none. */
static uint64_t give_up_and_vacate(struct ledger *ledger, struct tenant_cache *own)
{
    struct interval page = cache_give_up_page(ledger, own);
    while (page.start < page.end && cache_vacate_page(ledger, own, page.start)) {
    }
    return page.end - page.start;
}

void cache_shrink(struct ledger *ledger, uint64_t bytes)
{
    while (bytes > 0 && ledger->cache.largest) {
        uint64_t size = give_up_and_vacate(ledger, ledger->cache.largest);
        if (size == 0)
            return;
        bytes = subtract_floor(bytes, size);
    }
}

void cache_clear(struct ledger *ledger)
{
    struct tenant_cache *own;
    LIST_FOREACH (own, &ledger->cache.tenants, in_cache) {
        while (cache_evict_one(ledger, own)) {
        }
        while (!TAILQ_EMPTY(&own->unfinished))
            entry_remove(ledger, TAILQ_FIRST(&own->unfinished));
        while (give_up_and_vacate(ledger, own)) {
        }
    }
}

void cache_destroy(struct ledger *ledger)
{
    cache_clear(ledger);
    while (!LIST_EMPTY(&ledger->cache.tenants))
        tenant_cache_free(LIST_FIRST(&ledger->cache.tenants));
}
