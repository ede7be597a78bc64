#include "server/pool/pool.h"

#include <stdlib.h>
#include <string.h>

/* Addresses are cheap, and a surplus lets a block start on fresh ones when holes do not fit. */
enum { ADDRESSES_PER_BUDGET = 16 };

uint64_t pool_address_bytes(uint64_t budget_bytes, uint64_t granule_bytes)
{
    return round_up(max_u64(budget_bytes, 1), granule_bytes) * ADDRESSES_PER_BUDGET * ARENA_COUNT;
}

gpupool_error *pool_init(struct pool *pool, uint64_t budget_bytes, uint64_t granule_bytes)
{
    INVARIANT(is_power_of_two(granule_bytes));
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
            span_set_give(&pool->arenas[i].unbacked, all);
    }
    if (complete)
        return NULL;
    pool_destroy(pool);
    return error_no_memory();
}

void pool_destroy(struct pool *pool)
{
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        span_set_clear(&pool->arenas[i].ready);
        span_set_clear(&pool->arenas[i].unbacked);
    }
    free(pool->granules);
    free(pool->freed_at);
    *pool = (struct pool){0};
}

static gpupool_error *copy_member(struct span_set *copy, const struct span *member)
{
    if (!span_set_copy_member(copy, member))
        return error_no_memory();
    return NULL;
}

gpupool_error *pool_copy_candidates(struct pool *copy, struct pool *pool, const uint64_t *sizes,
                                    size_t count)
{
    for (size_t i = 0; i < ARENA_COUNT; i++)
        if (!span_set_copy_candidates(&copy->arenas[i].ready, &pool->arenas[i].ready, sizes, count))
            return error_no_memory();
    return NULL;
}

gpupool_error *pool_copy_neighbours(struct pool *copy, struct pool *pool, struct interval interval)
{
    struct span_set *to = &pool_arena_at(copy, interval.start)->ready;
    struct span_set *from = &pool_arena_at(pool, interval.start)->ready;
    TRY(copy_member(to, span_set_find(from, interval.start - 1)));
    return copy_member(to, span_set_find(from, interval.end));
}

gpupool_error *pool_copy(struct pool *copy, struct pool *pool)
{
    INVARIANT(copy->arena_bytes == pool->arena_bytes && copy->reserved_bytes == 0);
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        struct arena *to = &copy->arenas[i], *from = &pool->arenas[i];
        span_set_clear(&to->unbacked);
        for (struct span *hole = span_set_largest(&from->ready);
             hole && hole->size >= pool->granule_bytes;
             hole = span_set_next_smaller(&from->ready, hole))
            TRY(copy_member(&to->ready, hole));
        for (struct span *gap = span_set_first(&from->unbacked); gap; gap = span_set_next(gap)) {
            TRY(copy_member(&to->unbacked, gap));
            TRY(pool_copy_neighbours(copy, pool, (struct interval){gap->start, span_end(gap)}));
        }
    }
    for (struct interval extent = pool_extent_from(pool, 0); extent.start < extent.end;
         extent = pool_extent_from(pool, extent.end))
        memcpy(pool_granule_at(copy, extent.start), pool_granule_at(pool, extent.start),
               pool_granule_at(pool, extent.start)->count * sizeof(struct granule));
    copy->reserved_bytes = pool->reserved_bytes;
    copy->out_bytes = pool->out_bytes;
    copy->unusable_bytes = pool->unusable_bytes;
    copy->peak_out_bytes = pool->peak_out_bytes;
    return NULL;
}

static gpupool_error *take_from(struct pool *pool, struct span *hole, uint64_t start, uint64_t size,
                                struct span **out)
{
    *out = span_set_take(&pool_arena_at(pool, start)->ready, hole, start, size);
    if (!*out)
        return error_no_memory();
    pool->out_bytes += size;
    INVARIANT(pool->out_bytes <= pool->reserved_bytes);
    pool->peak_out_bytes = max_u64(pool->peak_out_bytes, pool->out_bytes);
    return NULL;
}

gpupool_error *pool_take(struct pool *pool, uint64_t size, uint64_t alignment, bool any_arena,
                         struct span **out)
{
    INVARIANT(size > 0 && is_power_of_two(alignment));
    struct span *hole = span_set_best_fit(&pool_arena_for(pool, size)->ready, size, alignment);
    for (size_t i = 0; i < ARENA_COUNT && any_arena && !hole; i++)
        hole = span_set_best_fit(&pool->arenas[i].ready, size, alignment);
    *out = NULL;
    if (!hole)
        return NULL;
    return take_from(pool, hole, round_up(hole->start, alignment), size, out);
}

gpupool_error *pool_take_at(struct pool *pool, uint64_t start, uint64_t size, struct span **out)
{
    struct span *hole = span_set_find(&pool_arena_at(pool, start)->ready, start);
    *out = NULL;
    if (!hole || size > span_end(hole) - start)
        return NULL;
    return take_from(pool, hole, start, size, out);
}

void pool_give(struct pool *pool, struct span *block, uint64_t now)
{
    INVARIANT(!span_set_find(&pool_arena_at(pool, block->start)->ready, block->start));
    INVARIANT(pool_granule_at(pool, block->start)->count > 0);
    size_t last = pool_granule_number(pool, span_end(block) - 1);
    for (size_t i = pool_granule_number(pool, block->start); i <= last; i++)
        pool->freed_at[i] = now;
    SUBTRACT(pool->out_bytes, block->size);
    span_set_give(&pool_arena_at(pool, block->start)->ready, block);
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
        struct span *gap = span_set_find(&pool_arena_at(pool, address)->unbacked, address);
        struct interval extent = pool_extent_at(pool, address);
        if (!gap && extent.start == address)
            return extent;
        if (gap)
            address = span_end(gap);
        else
            address = extent.end;
    }
    return (struct interval){UINT64_MAX, UINT64_MAX};
}

struct interval pool_whole_extents(const struct pool *pool, uint64_t start, uint64_t end)
{
    struct interval first = pool_extent_at(pool, start);
    struct interval last = pool_extent_at(pool, end - 1);
    struct interval whole = {start, end};
    if (first.start != start)
        whole.start = first.end;
    if (last.end != end)
        whole.end = last.start;
    return whole;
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
        struct span *hole = span_set_find(&arena->ready, returning[i].start - 1);
        uint64_t start = hole ? hole->start : returning[i].start;
        uint64_t end = start, counted = 0;
        while (pool_arena_at(pool, end) == arena) {
            if (i < count && returning[i].start == end) {
                end = returning[i++].end;
                continue;
            }
            hole = span_set_find(&arena->ready, end);
            if (!hole)
                break;
            end = span_end(hole);
            counted += whole_extent_bytes(pool, hole->start, end);
        }
        offer->hole_bytes = max_u64(offer->hole_bytes, end - start);
        offer->spare_bytes += whole_extent_bytes(pool, start, end) - counted;
    }
}

struct offer pool_offer(struct pool *pool, struct interval *returning, size_t returning_count)
{
    struct offer offer = {0};
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        struct span *hole = span_set_largest(&pool->arenas[i].ready);
        if (hole)
            offer.hole_bytes = max_u64(offer.hole_bytes, hole->size);
        for (; hole && hole->size >= pool->granule_bytes;
             hole = span_set_next_smaller(&pool->arenas[i].ready, hole))
            offer.spare_bytes += whole_extent_bytes(pool, hole->start, span_end(hole));
    }
    offer_returning(pool, returning, returning_count, &offer);
    return offer;
}

struct interval pool_find_spare(struct pool *pool, uint64_t least_bytes, uint64_t most_bytes)
{
    for (size_t i = ARENA_COUNT; i-- > 0 && most_bytes >= least_bytes;) {
        struct span_set *ready = &pool->arenas[i].ready;
        for (struct span *hole = span_set_largest(ready); hole && hole->size >= least_bytes;
             hole = span_set_next_smaller(ready, hole)) {
            struct interval whole = pool_whole_extents(pool, hole->start, span_end(hole));
            for (uint64_t at = whole.start; at < whole.end; at = pool_extent_at(pool, at).end) {
                uint64_t size = pool_extent_at(pool, at).end - at;
                if (size >= least_bytes && size <= most_bytes)
                    return pool_extent_at(pool, at);
            }
        }
    }
    return (struct interval){0};
}

uint64_t pool_largest_block(struct pool *pool, struct offer offer, uint64_t room_bytes)
{
    struct span *fresh = span_set_largest(&pool->arenas[ARENA_LARGE].unbacked);
    uint64_t movable = round_down(room_bytes, pool->granule_bytes) + offer.spare_bytes;
    if (!fresh)
        return offer.hole_bytes;
    return max_u64(offer.hole_bytes, min_u64(movable, fresh->size));
}

/* Whether the backed interval consists of whole, well-formed extents. */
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
    if (!span_set_is_sound(&arena->ready) || !span_set_is_sound(&arena->unbacked))
        return "a set of spans is damaged";

    uint64_t end = start + pool->arena_bytes;
    struct span *ready = span_set_first(&arena->ready);
    for (struct span *gap = span_set_first(&arena->unbacked);; gap = span_set_next(gap)) {
        uint64_t backed_end = gap ? gap->start : end;
        if (!extents_tile(pool, start, backed_end))
            return "addresses that count as backed lack their extents";
        for (; ready && ready->start < backed_end; ready = span_set_next(ready))
            if (ready->start < start || span_end(ready) > backed_end)
                return "ready memory is not backed";
        if (!gap && ready)
            return "ready memory is outside its arena";
        if (!gap)
            return NULL;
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
