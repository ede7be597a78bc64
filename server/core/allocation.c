#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "server/core/trees.h"

static uint64_t block_bytes(const struct allocation *allocation)
{
    return round_up(allocation->size_bytes, BLOCK_UNIT_BYTES);
}

gpupool_error *batch_init(struct batch *batch, uint64_t lease_id,
                          const struct allocation_spec *specs, size_t count)
{
    *batch = (struct batch){.lease_id = lease_id, .items = calloc(count, sizeof(void *))};
    if (!batch->items)
        return error_no_memory();
    for (; batch->count < count; batch->count++) {
        const struct allocation_spec *spec = &specs[batch->count];
        size_t label_size = strlen(spec->label) + 1;
        struct allocation *item = calloc(1, sizeof *item + label_size);
        if (!item) {
            batch_destroy(batch);
            return error_no_memory();
        }
        item->size_bytes = spec->size_bytes;
        item->alignment = spec->alignment;
        memcpy(item->label, spec->label, label_size);
        batch->items[batch->count] = item;
        batch->total_bytes = add_ceiling(batch->total_bytes, block_bytes(item));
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
    TRY(pool_take(&books->pool, block_bytes(item), item->alignment, any_arena, &item->block));
    batch->placed += item->block != NULL;
    return NULL;
}

gpupool_error *batch_place(struct books *books, struct batch *batch)
{
    struct lease *lease;
    TRY(lease_require(books, batch->lease_id, &lease));
    for (size_t i = batch->placed; i < batch->count && i == batch->placed; i++)
        TRY(place_next(books, batch, false));
    return NULL;
}

gpupool_error *batch_plan(struct books *books, struct batch *batch, struct plan *out)
{
    struct allocation *item = batch->items[batch->placed];
    uint64_t room = books_room(books);
    *out = (struct plan){0};
    /* A batch that cannot fit as a whole should not stir the pool first. */
    if (batch->total_bytes <= room + books->pool.reserved_bytes - books->usage.active_bytes) {
        TRY(plan_block(&books->pool, block_bytes(item), item->alignment, room, out));
        if (out->count == 0)
            TRY(place_next(books, batch, true));
    }
    return out->count || item->block ? NULL : error_new(STATUS_OUT_OF_MEMORY, "out of memory");
}

gpupool_error *batch_commit(struct books *books, struct batch *batch, uint64_t *out_ids)
{
    struct lease *lease;
    TRY(lease_require(books, batch->lease_id, &lease));
    if (!account_charge(&books->config.account->allocations, batch->count, MAX_ALLOCATIONS))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "%zu more allocations would pass the limit of %d; free some first",
                         batch->count, MAX_ALLOCATIONS);

    for (size_t i = 0; i < batch->count; i++) {
        struct allocation *item = batch->items[i];
        do
            item->id = books_random_id(books);
        while (RB_INSERT(allocations_by_id, &books->allocations, item));
        item->lease = lease;
        RB_INSERT(allocations_in_lease, &lease->allocations, item);
        usage_add(&lease->usage, usage_of(item));
        usage_add(&books->usage, usage_of(item));
        out_ids[i] = item->id;
    }
    books->num_allocs += batch->count;
    books->peak_active_bytes = max_u64(books->peak_active_bytes, books->usage.active_bytes);
    batch->count = batch->placed = 0;
    return NULL;
}

void batch_abort(struct books *books, struct batch *batch)
{
    while (batch->placed) {
        struct allocation *item = batch->items[--batch->placed];
        pool_give(&books->pool, item->block, books->now);
        item->block = NULL;
    }
}

gpupool_error *batch_refuse(struct books *books, const struct batch *batch)
{
    struct counters counters;
    books->num_oom++;
    books_read_counters(books, &counters);
    return error_new(STATUS_OUT_OF_MEMORY,
                     "cannot allocate %s in %zu block%s on device %u: %s of %s is available, and "
                     "the largest block is %s",
                     format_size(batch->total_bytes).text, batch->count,
                     batch->count == 1 ? "" : "s", books->config.device_index,
                     format_size(counters.available_bytes).text,
                     format_size(counters.device_total_bytes).text,
                     format_size(counters.largest_block_bytes).text);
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

void allocation_free(struct books *books, struct allocation *allocation)
{
    usage_subtract(&books->usage, usage_of(allocation));
    books->config.account->allocations -= 1;
    allocation_retire(books, allocation);
}

void allocation_retire(struct books *books, struct allocation *allocation)
{
    RB_REMOVE(allocations_by_id, &books->allocations, allocation);
    RB_REMOVE(allocations_in_lease, &allocation->lease->allocations, allocation);
    usage_subtract(&allocation->lease->usage, usage_of(allocation));
    allocation->lease = NULL;

    if (allocation->dirty.count || allocation->pins) {
        STAILQ_INSERT_TAIL(&books->retired, allocation, in_retired);
        books->retired_count++;
    } else {
        pool_give(&books->pool, allocation->block, books->now);
        free(allocation);
    }
}

void allocation_settle(struct books *books, bool is_clean)
{
    struct allocation *allocation = STAILQ_FIRST(&books->retired);
    STAILQ_REMOVE_HEAD(&books->retired, in_retired);
    books->retired_count--;
    if (is_clean) {
        pool_give(&books->pool, allocation->block, books->now);
    } else {
        books->pool.spoiled_bytes += allocation->block->size;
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
    if (!range_fits(range->offset, range->size_bytes, allocation->size_bytes))
        return error_new(STATUS_OUT_OF_RANGE,
                         "%" PRIu64 " bytes at offset %" PRIu64 " do not fit in allocation %" PRIu64
                         ", which has %" PRIu64 " bytes",
                         range->size_bytes, range->offset, allocation->id, allocation->size_bytes);
    *out = allocation;
    return NULL;
}
