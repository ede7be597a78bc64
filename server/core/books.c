#include "server/core/books.h"

#include <stdlib.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/trees.h"

static gpupool_error *heap_init(struct heap *heap, enum heap_kind kind,
                                const struct books_config *config)
{
    uint64_t budget = config->heap_bytes[kind];
    TRY(pool_init(&heap->pool, budget, config->granule_bytes));
    heap->pool.heap = kind;

    /* Offsets stay below MAX_ID, so that JSON keeps them exact. */
    uint64_t end = pool_address_bytes(budget, config->granule_bytes);
    struct span *offsets = span_new(end, MAX_ID - end);
    if (!offsets)
        return error_no_memory();
    ranges_give(&heap->outer_offsets, offsets);
    return NULL;
}

gpupool_error *books_init(struct books *books, const struct books_config *config)
{
    *books = (struct books){.config = *config};
    STAILQ_INIT(&books->ended);
    STAILQ_INIT(&books->retired);
    STAILQ_INIT(&books->dropped);
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++)
        TRY(heap_init(&books->heaps[kind], kind, config));
    return NULL;
}

void books_clear(struct books *books)
{
    for (struct lease *lease; (lease = RB_ROOT(&books->leases));)
        lease_end(books, lease);
    for (struct name *name; (name = name_after(books, ANYONE, 0));)
        name_delete(books, name);
}

void books_destroy(struct books *books)
{
    books_clear(books);
    lease_reclaim(books, UINT64_MAX);
    while (books->retired_count)
        allocation_settle(books, false);
    while (books->dropped_count)
        slab_settle(books);
    while (!RB_EMPTY(&books->reservations))
        reservation_free(books, RB_ROOT(&books->reservations));
    for (struct share *share; (share = SLIST_FIRST(&books->shares)); free(share))
        SLIST_REMOVE_HEAD(&books->shares, in_books);
    events_clear(books);
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        pool_destroy(&books->heaps[i].pool);
        ranges_clear(&books->heaps[i].outer_offsets);
    }
}

void books_advance(struct books *books, uint64_t now, uint64_t wall_now)
{
    books->now = max_u64(books->now, now);
    books->wall_now = wall_now;
    for (struct lease *lease; (lease = RB_MIN(leases_by_deadline, &books->deadlines)) &&
                              lease->deadline <= books->now;) {
        books->activity.leases_expired++;
        lease_lose(books, lease, LEASE_EXPIRED,
                   error_new(STATUS_LEASE_LOST, "it was not renewed within its TTL of %s",
                             format_duration(lease->ttl).text));
    }
    for (struct name *name;
         (name = RB_MIN(names_by_deadline, &books->lingering)) && name->deadline <= books->now;)
        name_delete(books, name);
}

void books_fail(struct books *books, const char *reason)
{
    if (!books->failure[0])
        text_copy(books->failure, sizeof books->failure, reason);
    for (struct lease *lease; (lease = RB_ROOT(&books->leases));)
        lease_lose(books, lease, LEASE_LOST,
                   error_new(STATUS_DEVICE_FAILED, "its device failed: %s", reason));
    books_clear(books);
}

gpupool_error *books_require_working(const struct books *books)
{
    if (books->failure[0])
        return error_new(STATUS_DEVICE_FAILED, "device %u is unavailable: %s",
                         books->config.device_index, books->failure);
    return NULL;
}

gpupool_error *books_require_heap(const struct books *books, enum heap_kind heap)
{
    if (books->config.heap_bytes[heap] == 0)
        return error_new(STATUS_NO_SUCH_HEAP, "device %u has no %s heap",
                         books->config.device_index, heap_name(heap));
    return NULL;
}

void books_commit_plan(struct books *books, struct plan *plan)
{
    struct pool *pool = plan->pool;
    struct heap *heap = &books->heaps[pool->heap];
    uint64_t reserved_before = pool->reserved_bytes, created_before = pool->extents_created;
    plan_commit(plan, books->now);

    heap->extents_created += pool->extents_created - created_before;
    if (pool != &heap->pool) {
        heap->outer_reserved_bytes += pool->reserved_bytes - reserved_before;
        reservation_review(books, CONTAINER_OF(pool, struct reservation, pool));
    }
    heap->peak_reserved_bytes = max_u64(heap->peak_reserved_bytes, heap_reserved_bytes(heap));
}

struct interval books_extent_from(struct books *books, enum heap_kind heap, uint64_t offset)
{
    struct interval extent = pool_extent_from(&books->heaps[heap].pool, offset);
    for (struct reservation *own = heap == HEAP_DEVICE ? reservation_from(books, offset) : NULL;
         own && extent.start == NOWHERE; own = RB_NEXT(reservations, NULL, own)) {
        uint64_t start = own->offsets->start;
        extent = pool_extent_from(&own->pool, subtract_floor(offset, start));
        if (extent.start != NOWHERE)
            extent = (struct interval){start + extent.start, start + extent.end};
    }
    return extent;
}
