#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "server/core/trees.h"

static uint64_t block_bytes(const struct allocation *allocation)
{
    return round_up(allocation->spec.size_bytes, BLOCK_UNIT_BYTES);
}

gpupool_error *batch_init(struct batch *batch, uint64_t lease_id,
                          const struct allocation_spec *specs, size_t count)
{
    *batch = (struct batch){
        .lease_id = lease_id, .planned_start = NOWHERE, .items = calloc(count, sizeof(void *))};
    if (!batch->items)
        return error_no_memory();
    for (; batch->count < count; batch->count++) {
        const struct allocation_spec *spec = &specs[batch->count];
        struct allocation *item =
            calloc(1, sizeof *item + strlen(spec->label) + strlen(spec->element_type) + 2);
        if (!item) {
            batch_destroy(batch);
            return error_no_memory();
        }
        char *type = stpcpy(item->text, spec->label) + 1;
        stpcpy(type, spec->element_type);
        item->spec = *spec;
        item->spec.label = item->text;
        item->spec.element_type = type;
        batch->items[batch->count] = item;
        batch->heap_bytes[spec->heap] =
            add_ceiling(batch->heap_bytes[spec->heap], block_bytes(item));
    }
    return NULL;
}

void batch_destroy(struct batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        free(batch->items[i]);
    free(batch->items);
    *batch = (struct batch){0};
}

static gpupool_error *place_next(struct books *books, struct batch *batch, bool any_arena)
{
    struct allocation *item = batch->items[batch->placed];
    struct pool *pool = &heap_of(books, item)->pool;
    if (batch->planned_start != NOWHERE)
        TRY(pool_take_at(pool, batch->planned_start, block_bytes(item), &item->block));
    batch->planned_start = NOWHERE;
    if (!item->block)
        TRY(pool_take(pool, block_bytes(item), item->spec.alignment, any_arena, &item->block));
    batch->placed += item->block != NULL;
    return NULL;
}

gpupool_error *batch_place(struct books *books, struct batch *batch)
{
    struct lease *lease;
    TRY(lease_require(books, batch->lease_id, &lease));
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        if (batch->heap_bytes[heap])
            TRY(books_require_heap(books, heap));
    for (size_t i = batch->placed; i < batch->count && i == batch->placed; i++)
        TRY(place_next(books, batch, false));
    return NULL;
}

static gpupool_error *lacks_memory(struct batch *batch, enum heap_kind heap)
{
    batch->short_heap = heap;
    return error_new(STATUS_OUT_OF_MEMORY, "out of memory");
}

gpupool_error *batch_plan(struct books *books, struct batch *batch, struct plan *out)
{
    *out = (struct plan){0};
    /* A batch that cannot fit as a whole should not stir the pools first. */
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        uint64_t cached =
            books->heaps[kind].pool.reserved_bytes - books->heaps[kind].usage.active_bytes;
        if (batch->heap_bytes[kind] > max_u64(books_available(books, kind), cached))
            return lacks_memory(batch, kind);
    }

    struct allocation *item = batch->items[batch->placed];
    struct pool *pool = &heap_of(books, item)->pool;
    enum heap_kind kind = batch->short_heap = item->spec.heap;
    uint64_t room = batch->keeps_to_cache ? 0 : books_room(books, kind);
    TRY(plan_block(pool, block_bytes(item), item->spec.alignment, room, out,
                   &batch->planned_start));
    item->was_miss |= out->count > 0;
    if (out->count == 0)
        TRY(place_next(books, batch, true));
    /* The device heap's cache may be all that stands in managed memory's way. */
    if (out->count == 0 && !item->block && kind == HEAP_MANAGED && !batch->keeps_to_cache &&
        room < books->config.heap_bytes[kind] - pool->reserved_bytes)
        TRY(plan_trim(&books->heaps[HEAP_DEVICE].pool, UINT64_MAX,
                      block_bytes(item) / pool->granule_bytes + 1, out));
    return out->count || item->block ? NULL : lacks_memory(batch, kind);
}

/* Adds an allocation to its lease's figures or takes it out, and keeps the ranking in order. */
static void count_in_lease(struct books *books, const struct allocation *allocation,
                           void (*change)(struct usage *total, struct usage part))
{
    struct holding *holding = &allocation->lease->holdings[allocation->spec.heap];
    struct holdings *ranking =
        allocation->lease->ended ? NULL : &heap_of(books, allocation)->ranking;
    if (ranking && holding->usage.count)
        RB_REMOVE(holdings, ranking, holding);
    change(&holding->usage, usage_of(allocation));
    if (ranking && holding->usage.count)
        RB_INSERT(holdings, ranking, holding);
}

static gpupool_error *record_refusal(struct books *books, const struct batch *batch,
                                     enum heap_kind heap, gpupool_error *error)
{
    struct lease *lease = lease_find(books, batch->lease_id);
    struct holder subject = {batch->lease_id, batch->heap_bytes[heap],
                             lease ? lease->labels : NULL};
    return event_record(books, EVENT_REFUSED, subject, heap, error);
}

gpupool_error *batch_commit(struct books *books, struct batch *batch, uint64_t *out_ids)
{
    struct lease *lease;
    TRY(lease_require(books, batch->lease_id, &lease));
    if (!account_charge(&books->config.account->allocations, batch->count, MAX_ALLOCATIONS))
        return record_refusal(
            books, batch, batch->items[0]->spec.heap,
            error_new(STATUS_LIMIT_EXCEEDED,
                      "%zu more allocations would pass the limit of %d; free some first",
                      batch->count, MAX_ALLOCATIONS));

    for (size_t i = 0; i < batch->count; i++) {
        struct allocation *item = batch->items[i];
        do
            item->id = books_random_id(books);
        while (RB_INSERT(allocations_by_id, &books->allocations, item));
        item->lease = lease;
        RB_INSERT(allocations_in_lease, &lease->allocations, item);
        count_in_lease(books, item, usage_add);

        struct heap *heap = heap_of(books, item);
        RB_INSERT(allocations_by_address, &heap->allocations, item);
        usage_add(&heap->usage, usage_of(item));
        heap->peak_active_bytes = max_u64(heap->peak_active_bytes, heap->usage.active_bytes);
        *(item->was_miss ? &heap->pool_misses : &heap->pool_hits) += 1;
        out_ids[i] = item->id;
    }
    batch->count = batch->placed = 0;
    return NULL;
}

void batch_abort(struct books *books, struct batch *batch)
{
    batch->planned_start = NOWHERE;
    while (batch->placed) {
        struct allocation *item = batch->items[--batch->placed];
        pool_give(&heap_of(books, item)->pool, item->block, books->now);
        item->block = NULL;
    }
}

gpupool_error *batch_refuse(struct books *books, const struct batch *batch)
{
    enum heap_kind kind = batch->short_heap;
    struct counters counters;
    char blocks[48] = "", holders[768];
    books->heaps[kind].num_oom++;
    books_read_counters(books, &counters);
    heap_describe_holders(&books->heaps[kind], holders, sizeof holders);
    if (batch->count > 1)
        (void)snprintf(blocks, sizeof blocks, " for %zu blocks", batch->count);
    return record_refusal(
        books, batch, kind,
        error_new(
            STATUS_OUT_OF_MEMORY,
            "cannot allocate %s%s on the %s heap of device %u: %s%s of %s is available, and the "
            "largest block is %s%s%s",
            format_size(batch->heap_bytes[kind]).text, blocks, heap_name(kind),
            books->config.device_index, batch->keeps_to_cache ? "the driver refused, though " : "",
            format_size(counters.heaps[kind].available_bytes).text,
            format_size(counters.heaps[kind].total_bytes).text,
            format_size(counters.heaps[kind].largest_block_bytes).text, *holders ? "; " : "",
            holders));
}

struct allocation *allocation_find(struct lease *lease, uint64_t id)
{
    struct allocation key = {.id = id};
    return RB_FIND(allocations_in_lease, &lease->allocations, &key);
}

struct allocation *allocation_after(struct books *books, struct lease *lease, uint64_t id)
{
    struct allocation key = {.id = add_ceiling(id, 1)};
    return lease ? RB_NFIND(allocations_in_lease, &lease->allocations, &key)
                 : RB_NFIND(allocations_by_id, &books->allocations, &key);
}

struct allocation *allocation_from(struct heap *heap, uint64_t address)
{
    struct allocation key = {.block = &(struct span){.start = address}};
    return RB_NFIND(allocations_by_address, &heap->allocations, &key);
}

void allocation_free(struct books *books, struct allocation *allocation)
{
    usage_subtract(&heap_of(books, allocation)->usage, usage_of(allocation));
    books->config.account->allocations -= 1;
    allocation_retire(books, allocation);
}

void allocation_retire(struct books *books, struct allocation *allocation)
{
    RB_REMOVE(allocations_by_id, &books->allocations, allocation);
    RB_REMOVE(allocations_in_lease, &allocation->lease->allocations, allocation);
    RB_REMOVE(allocations_by_address, &heap_of(books, allocation)->allocations, allocation);
    count_in_lease(books, allocation, usage_subtract);
    allocation->lease = NULL;

    if (allocation->dirty.count || allocation->pins) {
        STAILQ_INSERT_TAIL(&books->retired, allocation, in_retired);
        books->retired_count++;
    } else {
        pool_give(&heap_of(books, allocation)->pool, allocation->block, books->now);
        free(allocation);
    }
}

void allocation_settle(struct books *books, bool is_clean)
{
    struct allocation *allocation = STAILQ_FIRST(&books->retired);
    STAILQ_REMOVE_HEAD(&books->retired, in_retired);
    books->retired_count--;
    if (is_clean) {
        pool_give(&heap_of(books, allocation)->pool, allocation->block, books->now);
    } else {
        heap_of(books, allocation)->pool.spoiled_bytes += allocation->block->size;
        free(allocation->block);
    }
    free(allocation);
}

gpupool_error *allocation_resolve(struct books *books, const struct range *range,
                                  struct allocation **out)
{
    struct lease *lease;
    TRY(lease_require(books, range->lease_id, &lease));
    struct allocation *allocation = allocation_find(lease, range->allocation_id);
    if (!allocation)
        return error_new(STATUS_NOT_FOUND, "lease %" PRIu64 " holds no allocation %" PRIu64,
                         range->lease_id, range->allocation_id);
    if (!range_fits(range->offset, range->size_bytes, allocation->spec.size_bytes))
        return error_new(STATUS_OUT_OF_RANGE,
                         "%" PRIu64 " bytes at offset %" PRIu64 " do not fit in allocation %" PRIu64
                         ", which has %" PRIu64 " bytes",
                         range->size_bytes, range->offset, allocation->id,
                         allocation->spec.size_bytes);
    *out = allocation;
    return NULL;
}
