#include "server/core/restore/pools.h"

#include "common/units.h"

gpupool_error *restore_find_place(const struct restore *restore, uint64_t heap,
                                  uint64_t reservation_serial, uint64_t start,
                                  struct pool_place *out)
{
    const struct reference *own = restore_find(restore, RECORD_RESERVATION, reservation_serial);
    if (heap >= HEAP_COUNT || (reservation_serial && (!own || heap != HEAP_DEVICE)))
        return saved_damage("some memory is in no pool");
    if (own) {
        struct reservation *reservation = own->thing;
        *out = (struct pool_place){&reservation->pool, reservation, start};
        return NULL;
    }
    /* A larger budget adds addresses at both ends, so that each block stays in its arena. */
    struct pool *pool = &restore->ledger->heaps[heap].pool;
    uint64_t former_bytes =
        pool_address_bytes(restore->saved->device->layout_bytes[heap], pool->granule_bytes);
    *out = (struct pool_place){pool, NULL, start + pool->arena_bytes - former_bytes / ARENA_COUNT};
    return NULL;
}

gpupool_error *restore_check_draw(const struct reservation *reservation, uint64_t bytes)
{
    if (reservation &&
        !range_fits(reservation_drawn_bytes(reservation), bytes, reservation->size_bytes))
        return saved_damage("a reservation is overdrawn");
    return NULL;
}

static gpupool_error *restore_extent(struct restore *restore, const struct stored_extent *stored)
{
    struct pool_place place = {0};
    struct plan plan;
    TRY(restore_find_place(restore, stored->heap, stored->reservation, stored->start, &place));
    TRY(restore_check_draw(place.reservation, stored->size));
    TRY(plan_extent_at(place.pool, (struct interval){place.start, place.start + stored->size},
                       &plan));
    if (plan.count == 0)
        return saved_damage("an extent lies where none can");
    gpupool_error *error = restore->memory.adopt_extent(restore->memory.state, &plan, stored->key);
    if (!error_is(error, STATUS_NOT_FOUND))
        return error;
    error_free(error);
    return NULL;
}

gpupool_error *restore_extents(struct restore *restore)
{
    const struct saved_list *list = &restore->saved->lists[RECORD_EXTENT];
    for (size_t i = 0; i < list->count; i++)
        TRY(restore_extent(restore, list->items[i].bytes));
    return NULL;
}

/* ---- Budgets ---- */

static uint64_t taken_bytes(const struct ledger *ledger, enum heap_kind heap)
{
    return heap_reserved_bytes(&ledger->heaps[heap]) +
           (heap == HEAP_DEVICE ? ledger->unbacked_bytes : 0);
}

static gpupool_error *plan_excess(const struct ledger *ledger, struct pool *pool, struct plan *out)
{
    return plan_release(
        pool,
        subtract_floor(taken_bytes(ledger, pool->heap), ledger->config.heap_bytes[pool->heap]),
        out);
}

static gpupool_error *release_excess(struct restore *restore, struct pool *pool)
{
    struct plan plan;
    TRY(plan_excess(restore->ledger, pool, &plan));
    if (plan.count == 0)
        return NULL;
    return restore->memory.release_extents(restore->memory.state, &plan);
}

/* All holes are about to be retired, so what is freed can be a hole for now, and leave room. */
static void reclaim_without_clearing(struct ledger *ledger)
{
    lease_reclaim(ledger, UINT64_MAX);
    while (ledger->retired_count)
        allocation_finish_clear(ledger, true);
}

static void shrink_cache_to_fit(struct ledger *ledger)
{
    uint64_t spare_bytes = pool_offer(&ledger->heaps[HEAP_DEVICE].pool, NULL, 0).spare_bytes;
    uint64_t over_budget = subtract_floor(taken_bytes(ledger, HEAP_DEVICE),
                                          ledger->config.heap_bytes[HEAP_DEVICE] + spare_bytes);
    uint64_t over_limit =
        subtract_floor(ledger->activity.cache_reserved_bytes, ledger->config.cache_bytes);
    cache_shrink(ledger, max_u64(over_budget, over_limit));
    reclaim_without_clearing(ledger);
}

static gpupool_error *check_budget(const struct restore *restore, enum heap_kind heap)
{
    uint64_t bytes = taken_bytes(restore->ledger, heap);
    uint64_t budget_bytes = restore->ledger->config.heap_bytes[heap];
    for (size_t i = 0; heap == HEAP_DEVICE && i < restore->excess.count; i++)
        SUBTRACT(bytes, restore->excess.steps[i].from->size);
    if (bytes <= budget_bytes)
        return NULL;
    return error_new(STATUS_INVALID_ARGUMENT,
                     "its allocations and reservations take %s of the %s heap, whose budget is now "
                     "only %s",
                     format_size(bytes).text, heap_name(heap), format_size(budget_bytes).text);
}

gpupool_error *restore_fit_budgets(struct restore *restore)
{
    struct ledger *ledger = restore->ledger;
    reclaim_without_clearing(ledger);
    for (struct reservation *own = reservation_from(ledger, 0); own;
         own = reservation_from(ledger, span_end(own->offsets)))
        if (!own->lease)
            TRY(release_excess(restore, &own->pool));
    shrink_cache_to_fit(ledger);
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        struct pool *pool = &ledger->heaps[heap].pool;
        TRY(heap == HEAP_DEVICE ? plan_excess(ledger, pool, &restore->excess)
                                : release_excess(restore, pool));
        TRY(check_budget(restore, heap));
    }
    return NULL;
}

/* ---- Holes ---- */

static gpupool_error *retire_holes_of(struct ledger *ledger, struct pool *pool,
                                      struct reservation *reservation)
{
    for (size_t i = 0; i < ARENA_COUNT; i++) {
        struct span_set *ready = &pool->arenas[i].ready;
        /* The largest first, since those are the most use to the first calls. */
        for (const struct span *hole = span_set_largest(ready); hole;
             hole = span_set_largest(ready)) {
            struct allocation *block = NULL;
            TRY(allocation_of_hole(pool, (struct interval){hole->start, span_end(hole)}, &block));
            block->reservation = reservation;
            dirty_mark(&block->dirty, (struct interval){0, block->block.size});
            allocation_send_back(ledger, block);
        }
    }
    return NULL;
}

gpupool_error *restore_retire_holes(struct restore *restore)
{
    struct ledger *ledger = restore->ledger;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        TRY(retire_holes_of(ledger, &ledger->heaps[heap].pool, NULL));
    for (struct reservation *own = reservation_from(ledger, 0); own;
         own = reservation_from(ledger, span_end(own->offsets)))
        TRY(retire_holes_of(ledger, &own->pool, own));
    return NULL;
}
