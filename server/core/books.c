#include "server/core/books.h"

#include "common/text.h"
#include "server/core/trees.h"

/* How many retired blocks a snapshot counts towards the largest block. Leaving some out can only
 * understate it, which keeps the promise. */
enum { MAX_RETURNING = 256 };

gpupool_error *books_init(struct books *books, const struct books_config *config)
{
    *books = (struct books){.config = *config};
    STAILQ_INIT(&books->ended);
    STAILQ_INIT(&books->retired);
    return pool_init(&books->pool, config->total_bytes, config->granule_bytes);
}

static void end_all_leases(struct books *books)
{
    for (struct lease *lease; (lease = RB_ROOT(&books->leases));)
        lease_end(books, lease);
}

void books_destroy(struct books *books)
{
    end_all_leases(books);
    lease_reclaim(books, UINT64_MAX);
    while (books->retired_count)
        allocation_settle(books, false);
    pool_destroy(&books->pool);
}

void books_advance(struct books *books, uint64_t now)
{
    books->now = max_u64(books->now, now);
    for (struct lease *lease;
         (lease = RB_MIN(leases_by_deadline, &books->deadlines)) && lease->deadline <= books->now;)
        lease_end(books, lease);
}

void books_fail(struct books *books, const char *reason)
{
    if (!books->failure[0])
        text_copy(books->failure, sizeof books->failure, reason);
    end_all_leases(books);
}

void books_set_driver_free(struct books *books, uint64_t free_bytes)
{
    books->free_and_reserved_bytes = free_bytes + books->pool.reserved_bytes;
}

static uint64_t driver_free(const struct books *books)
{
    return subtract_floor(books->free_and_reserved_bytes, books->pool.reserved_bytes);
}

uint64_t books_room(const struct books *books)
{
    return subtract_floor(driver_free(books), books->config.headroom_bytes);
}

void books_commit_plan(struct books *books, struct plan *plan)
{
    plan_commit(&books->pool, plan, books->now);
    books->peak_reserved_bytes = max_u64(books->peak_reserved_bytes, books->pool.reserved_bytes);
}

static uint64_t largest_block(struct books *books)
{
    struct interval returning[MAX_RETURNING];
    size_t count = 0;
    for (struct allocation *retired = STAILQ_FIRST(&books->retired);
         retired && count < MAX_RETURNING; retired = STAILQ_NEXT(retired, in_retired))
        returning[count++] = (struct interval){retired->block->start, span_end(retired->block)};
    return pool_largest_block(&books->pool, books_room(books), returning, count);
}

void books_read_counters(struct books *books, struct counters *out)
{
    *out = (struct counters){
        .device_free_bytes = driver_free(books),
        .device_total_bytes = books->config.total_bytes,
        .active_bytes = books->usage.active_bytes,
        .requested_bytes = books->usage.requested_bytes,
        .reserved_bytes = books->pool.reserved_bytes,
        .cached_bytes = books->pool.reserved_bytes - books->usage.active_bytes,
        .peak_active_bytes = books->peak_active_bytes,
        .peak_reserved_bytes = books->peak_reserved_bytes,
        .num_allocs = books->num_allocs,
        .num_frees = books->num_allocs - books->usage.count,
        .num_oom = books->num_oom,
        .extents_created = books->pool.extents_created,
    };
    if (books->failure[0])
        return;
    out->available_bytes = subtract_floor(out->device_free_bytes + out->cached_bytes,
                                          books->config.headroom_bytes + books->pool.spoiled_bytes);
    out->largest_block_bytes = largest_block(books);
}
