#include "server/core/cache/pages.h"

#include <stdlib.h>

#include "server/core/allocation.h"
#include "server/core/cache/policy.h"
#include "server/core/tenant_account.h"

static int compare_starts(const struct cache_page *a, const struct cache_page *b)
{
    return compare_u64(a->start, b->start);
}

TREE_DEFINE(cache_pages, cache_page, by_start, compare_starts)

/* ---- Tenants ---- */

struct tenant_cache *tenant_cache_find(const struct ledger *ledger, const struct tenant *tenant)
{
    const struct tenant_account *account = account_find(ledger, tenant);
    return account ? account->cache : NULL;
}

gpupool_error *tenant_cache_require(struct ledger *ledger, struct tenant_account *account,
                                    struct tenant_cache **out)
{
    if (!account->cache) {
        struct tenant_cache *own = calloc(1, sizeof *own);
        if (!own)
            return error_no_memory();
        own->account = account;
        policy_init(&own->policy);
        TAILQ_INIT(&own->unfinished);
        LIST_INSERT_HEAD(&ledger->cache.tenants, own, in_cache);
        account->cache = own;
    }
    *out = account->cache;
    return NULL;
}

void tenant_cache_free(struct tenant_cache *own)
{
    INVARIANT(own->page_bytes == 0 && own->index_bytes == 0 && own->namespace_count == 0);
    policy_destroy(&own->policy);
    LIST_REMOVE(own, in_cache);
    own->account->cache = NULL;
    free(own);
}

static void review_shares(struct cache *cache)
{
    struct tenant_cache *own;
    cache->largest = NULL;
    cache->holder_count = 0;
    LIST_FOREACH (own, &cache->tenants, in_cache) {
        if (own->page_bytes == 0)
            continue;
        cache->holder_count++;
        if (!cache->largest || own->page_bytes > cache->largest->page_bytes)
            cache->largest = own;
    }
}

/* ---- Pages ---- */

/* Where the page's holes are in their set. */
static uint64_t hole_base(const struct cache_page *page)
{
    return 2 * page->start;
}

struct cache_page *page_at(struct tenant_cache *own, uint64_t address)
{
    struct cache_page *page =
        cache_pages_floor(&own->pages, &(struct cache_page){.start = address});
    return page && address - page->start < page->size ? page : NULL;
}

static struct cache_page *page_of_hole(struct tenant_cache *own, const struct span *hole)
{
    return page_at(own, hole->start / 2);
}

struct cache_page *page_after(struct tenant_cache *own, struct cache_page *previous)
{
    return previous ? RB_NEXT(cache_pages, NULL, previous) : RB_MIN(cache_pages, &own->pages);
}

struct cache_page *page_find_empty(struct tenant_cache *own)
{
    const struct span *hole = span_set_largest(&own->holes);
    struct cache_page *page = hole ? page_of_hole(own, hole) : NULL;
    return page && page->used_bytes == 0 ? page : NULL;
}

gpupool_error *page_take(struct ledger *ledger, struct tenant_cache *own, struct interval extent,
                         struct cache_page **out)
{
    struct cache_page *page = malloc(sizeof *page);
    if (!page)
        return error_no_memory();
    *page = (struct cache_page){.owner = own,
                                .start = extent.start,
                                .size = extent.end - extent.start,
                                .empty_since = ledger->now};
    struct span *hole = span_new(hole_base(page), page->size);
    gpupool_error *error =
        hole ? allocation_of_hole(&ledger->heaps[HEAP_DEVICE].pool, extent, &page->block)
             : error_no_memory();
    if (error) {
        free(hole);
        free(page);
        return error;
    }
    span_set_give(&own->holes, hole);
    RB_INSERT(cache_pages, &own->pages, page);
    own->page_bytes += page->size;
    ledger->activity.cache_reserved_bytes += page->size;
    review_shares(&ledger->cache);
    *out = page;
    return NULL;
}

static void finish_leaving(struct ledger *ledger, struct cache_page *page)
{
    INVARIANT(page->is_leaving && LIST_EMPTY(&page->fragments));
    RB_REMOVE(cache_pages, &page->owner->pages, page);
    SUBTRACT(page->owner->page_bytes, page->size);
    SUBTRACT(ledger->activity.cache_reserved_bytes, page->size);
    SUBTRACT(ledger->cache.leaving_count, 1);
    review_shares(&ledger->cache);
    allocation_send_back(ledger, page->block);
    free(page);
}

void page_begin_leaving(struct ledger *ledger, struct cache_page *page)
{
    INVARIANT(!page->is_leaving);
    struct span_set *holes = &page->owner->holes;
    for (;;) {
        struct span *hole = span_set_last_before(holes, hole_base(page) + page->size);
        if (!hole || hole->start < hole_base(page))
            break;
        free(span_set_take(holes, hole, hole->start, hole->size));
    }
    page->is_leaving = true;
    ledger->cache.leaving_count++;
    if (page->used_bytes == 0)
        finish_leaving(ledger, page);
}

/* ---- Fragments ---- */

struct interval hole_find(struct tenant_cache *own, uint64_t least_bytes, uint64_t most_bytes)
{
    const struct span *hole = span_set_best_fit(&own->holes, most_bytes, 1);
    if (!hole)
        hole = span_set_largest(&own->holes);
    if (!hole || hole->size < min_u64(least_bytes, most_bytes))
        return (struct interval){0};
    uint64_t start = hole->start - page_of_hole(own, hole)->start;
    return (struct interval){start, start + min_u64(hole->size, most_bytes)};
}

gpupool_error *fragment_place(struct tenant_cache *own, struct fragment *fragment,
                              struct interval where)
{
    struct cache_page *page = page_at(own, where.start);
    uint64_t size = where.end - where.start, start = page ? page->start + where.start : 0;
    struct span *hole = page ? span_set_find(&own->holes, start) : NULL;
    if (!hole || size > span_end(hole) - start)
        return error_new(STATUS_NOT_FOUND, "that memory is not free");
    struct span *taken = span_set_take(&own->holes, hole, start, size);
    if (!taken)
        return error_no_memory();
    free(taken);
    fragment->page = page;
    fragment->offset = (uint32_t)(where.start - page->start);
    fragment->size = (uint32_t)size;
    LIST_INSERT_HEAD(&page->fragments, fragment, in_page);
    page->used_bytes += size;
    /* Before any byte moves, so that it is cleared for its next owner whatever happens. */
    dirty_mark(&page->block->dirty, (struct interval){fragment->offset, fragment->offset + size});
    return NULL;
}

/* Without host memory for the hole, its room stays unused until the page leaves. */
void fragment_unplace(struct ledger *ledger, struct fragment *fragment)
{
    struct cache_page *page = fragment->page;
    LIST_REMOVE(fragment, in_page);
    SUBTRACT(page->used_bytes, fragment->size);
    page->empty_since = ledger->now;
    if (page->is_leaving) {
        if (page->used_bytes == 0)
            finish_leaving(ledger, page);
        return;
    }
    struct span *hole = span_new(hole_base(page) + fragment->offset, fragment->size);
    if (hole)
        span_set_give(&page->owner->holes, hole);
}
