#include "server/core/pool.h"

#include <stdlib.h>

/* Addresses are cheap, and a surplus lets a block start on fresh ones when holes do not fit. */
enum { ADDRESSES_PER_BUDGET = 16 };

uint64_t pool_address_bytes(uint64_t budget_bytes, uint64_t granule_bytes)
{
    return round_up(max_u64(budget_bytes, 1), granule_bytes) * ADDRESSES_PER_BUDGET * ARENA_COUNT;
}

gpupool_error *pool_init(struct pool *pool, uint64_t budget_bytes, uint64_t granule_bytes)
{
    uint64_t address_bytes = pool_address_bytes(budget_bytes, granule_bytes);
    *pool = (struct pool){
        .granule_bytes = granule_bytes,
        .arena_bytes = address_bytes / ARENA_COUNT,
        .granules = calloc(address_bytes / granule_bytes, sizeof *pool->granules),
        .freed_at = calloc(address_bytes / granule_bytes, sizeof *pool->freed_at),
    };
    bool complete = pool->granules && pool->freed_at;
    for (size_t i = 0; i < ARENA_COUNT && complete; i++) {
        struct span *all = span_new(i * pool->arena_bytes, pool->arena_bytes);
        complete = all != NULL;
        if (all)
            ranges_give(&pool->arenas[i].unbacked, all);
    }
    if (complete)
        return NULL;
    pool_destroy(pool);
    return error_no_memory();
}

void pool_destroy(struct pool *pool)
{
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        ranges_clear(&pool->arenas[i].ready);
        ranges_clear(&pool->arenas[i].unbacked);
    }
    free(pool->granules);
    free(pool->freed_at);
    *pool = (struct pool){0};
}

static gpupool_error *take_from(struct pool *pool, struct span *hole, uint64_t start, uint64_t size,
                                struct span **out)
{
    if (!(*out = ranges_take(&pool_arena_at(pool, start)->ready, hole, start, size)))
        return error_no_memory();
    pool->out_bytes += size;
    pool->peak_out_bytes = max_u64(pool->peak_out_bytes, pool->out_bytes);
    return NULL;
}

gpupool_error *pool_take(struct pool *pool, uint64_t size, uint64_t alignment, bool any_arena,
                         struct span **out)
{
    struct span *hole = ranges_best_fit(&pool_arena_for(pool, size)->ready, size, alignment);
    for (size_t i = 0; i < ARENA_COUNT && any_arena && !hole; i++)
        hole = ranges_best_fit(&pool->arenas[i].ready, size, alignment);
    *out = NULL;
    return hole ? take_from(pool, hole, round_up(hole->start, alignment), size, out) : NULL;
}

gpupool_error *pool_take_at(struct pool *pool, uint64_t start, uint64_t size, struct span **out)
{
    struct span *hole = ranges_find(&pool_arena_at(pool, start)->ready, start);
    *out = NULL;
    return hole && size <= span_end(hole) - start ? take_from(pool, hole, start, size, out) : NULL;
}

void pool_give(struct pool *pool, struct span *block, uint64_t now)
{
    size_t last = pool_granule_number(pool, span_end(block) - 1);
    for (size_t i = pool_granule_number(pool, block->start); i <= last; i++)
        pool->freed_at[i] = now;
    pool->out_bytes -= block->size;
    ranges_give(&pool_arena_at(pool, block->start)->ready, block);
}

struct interval pool_extent_at(const struct pool *pool, uint64_t address)
{
    const struct granule *granule = pool_granule_at(pool, address);
    uint64_t start =
        round_down(address, pool->granule_bytes) - granule->index * pool->granule_bytes;
    return (struct interval){start, start + granule->count * pool->granule_bytes};
}

struct interval pool_extent_from(struct pool *pool, uint64_t address)
{
    while (address < ARENA_COUNT * pool->arena_bytes) {
        struct span *gap = ranges_find(&pool_arena_at(pool, address)->unbacked, address);
        struct interval extent = pool_extent_at(pool, address);
        if (!gap && extent.start == address)
            return extent;
        address = gap ? span_end(gap) : extent.end;
    }
    return (struct interval){UINT64_MAX, UINT64_MAX};
}

struct interval pool_whole_extents(const struct pool *pool, uint64_t start, uint64_t end)
{
    struct interval first = pool_extent_at(pool, start);
    struct interval last = pool_extent_at(pool, end - 1);
    return (struct interval){first.start == start ? start : first.end,
                             last.end == end ? end : last.start};
}

static uint64_t whole_extent_bytes(const struct pool *pool, uint64_t start, uint64_t end)
{
    struct interval whole = pool_whole_extents(pool, start, end);
    return subtract_floor(whole.end, whole.start);
}

static int compare_intervals(const void *a, const void *b)
{
    return compare_u64(((const struct interval *)a)->start, ((const struct interval *)b)->start);
}

/* Adds to the offer what each returning block would, by merging with its neighbours. */
static void offer_returning(struct pool *pool, struct interval *returning, size_t count,
                            struct offer *offer)
{
    if (count > 1)
        qsort(returning, count, sizeof *returning, compare_intervals);
    for (size_t i = 0; i < count;) {
        struct arena *arena = pool_arena_at(pool, returning[i].start);
        struct span *hole = ranges_find(&arena->ready, returning[i].start - 1);
        uint64_t start = hole ? hole->start : returning[i].start;
        uint64_t end = start, counted = 0;
        while (pool_arena_at(pool, end) == arena) {
            if (i < count && returning[i].start == end) {
                end = returning[i++].end;
            } else if ((hole = ranges_find(&arena->ready, end))) {
                end = span_end(hole);
                counted += whole_extent_bytes(pool, hole->start, end);
            } else {
                break;
            }
        }
        offer->hole_bytes = max_u64(offer->hole_bytes, end - start);
        offer->spare_bytes += whole_extent_bytes(pool, start, end) - counted;
    }
}

struct offer pool_offer(struct pool *pool, struct interval *returning, size_t returning_count)
{
    struct offer offer = {0};
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        struct span *hole = ranges_largest(&pool->arenas[i].ready);
        offer.hole_bytes = max_u64(offer.hole_bytes, hole ? hole->size : 0);
        for (; hole && hole->size >= pool->granule_bytes;
             hole = ranges_next_smaller(&pool->arenas[i].ready, hole))
            offer.spare_bytes += whole_extent_bytes(pool, hole->start, span_end(hole));
    }
    offer_returning(pool, returning, returning_count, &offer);
    return offer;
}

uint64_t pool_largest_block(struct pool *pool, struct offer offer, uint64_t room_bytes)
{
    struct span *fresh = ranges_largest(&pool->arenas[ARENA_LARGE].unbacked);
    uint64_t movable = round_down(room_bytes, pool->granule_bytes) + offer.spare_bytes;
    return max_u64(offer.hole_bytes, min_u64(movable, fresh ? fresh->size : 0));
}

/* Whether the backed range consists of whole, well-formed extents. */
static bool extents_tile(const struct pool *pool, uint64_t start, uint64_t end)
{
    while (start < end) {
        const struct granule *first = pool_granule_at(pool, start);
        if (first->count != 1 && first->count != LARGE_EXTENT_GRANULES)
            return false;
        for (uint8_t i = 0; i < first->count; i++)
            if (first[i].index != i || first[i].count != first->count ||
                first[i].handle != first->handle)
                return false;
        start += first->count * pool->granule_bytes;
    }
    return start == end;
}

static const char *check_arena(struct pool *pool, struct arena *arena, uint64_t start)
{
    if (!ranges_are_sound(&arena->ready) || !ranges_are_sound(&arena->unbacked))
        return "a set of ranges is damaged";

    uint64_t end = start + pool->arena_bytes;
    struct span *ready = ranges_first(&arena->ready);
    for (struct span *gap = ranges_first(&arena->unbacked);; gap = ranges_next(gap)) {
        uint64_t backed_end = gap ? gap->start : end;
        if (!extents_tile(pool, start, backed_end))
            return "addresses that count as backed lack their extents";
        for (; ready && ready->start < backed_end; ready = ranges_next(ready))
            if (ready->start < start || span_end(ready) > backed_end)
                return "ready memory is not backed";
        if (!gap)
            return ready ? "ready memory is outside its arena" : NULL;
        if (pool_granule_at(pool, gap->start)->count)
            return "an unbacked address has an extent";
        start = span_end(gap);
    }
}

const char *pool_check(struct pool *pool)
{
    uint64_t backed = 0, ready = 0;
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        const char *fault = check_arena(pool, &pool->arenas[i], i * pool->arena_bytes);
        if (fault)
            return fault;
        backed += pool->arena_bytes - pool->arenas[i].unbacked.total_bytes;
        ready += pool->arenas[i].ready.total_bytes;
    }
    if (backed != pool->reserved_bytes)
        return "reserved_bytes differs from the sum of the extents";
    if (ready + pool->out_bytes != backed)
        return "ready and out memory do not add up to the extents";
    return NULL;
}
