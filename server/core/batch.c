#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "server/core/trees.h"

static bool needs_slab(const struct allocation *item)
{
    return item->spec.is_mappable || item->spec.is_wrapped;
}

static uint64_t item_bytes(const struct books *books, const struct allocation *item)
{
    return spec_active_bytes(&item->spec, books->config.granule_bytes);
}

/* On one heap or, with HEAP_COUNT, on all. */
static uint64_t batch_bytes(const struct books *books, const struct batch *batch,
                            enum heap_kind heap)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < batch->count; i++)
        if (heap == HEAP_COUNT || batch->items[i]->spec.heap == heap)
            bytes = add_ceiling(bytes, item_bytes(books, batch->items[i]));
    return bytes;
}

/* One on a slab is shared from the start. Its hold waits in the list, so the commit cannot fail. */
static bool prepare_sharing(struct allocation *item)
{
    struct hold *hold =
        (item->sharing = calloc(1, sizeof *item->sharing)) ? malloc(sizeof *hold) : NULL;
    if (hold)
        LIST_INSERT_HEAD(&item->sharing->holds, hold, in_sharing);
    return hold != NULL;
}

gpupool_error *batch_init(struct batch *batch, const struct tenant *viewer, uint64_t lease_id,
                          const struct allocation_spec *specs, size_t count)
{
    *batch = (struct batch){.lease_id = lease_id,
                            .viewer = viewer,
                            .planned_start = NOWHERE,
                            .items = calloc(count, sizeof(void *))};
    if (!batch->items)
        return error_no_memory();
    bool is_whole = true;
    for (const struct allocation_spec *spec = specs; is_whole && spec < specs + count; spec++) {
        struct allocation *item =
            calloc(1, sizeof *item + strlen(spec->label) + strlen(spec->element_type) + 2);
        if (!(is_whole = item != NULL))
            break;
        char *type = stpcpy(item->text, spec->label) + 1;
        stpcpy(type, spec->element_type);
        item->spec = *spec;
        item->spec.label = item->text;
        item->spec.element_type = type;
        batch->items[batch->count++] = item;
        is_whole = !needs_slab(item) || prepare_sharing(item);
    }
    if (is_whole)
        return NULL;
    batch_destroy(batch);
    return error_no_memory();
}

void batch_destroy(struct batch *batch)
{
    for (size_t i = 0; i < batch->count; i++) {
        struct sharing *sharing = batch->items[i]->sharing;
        free(sharing ? LIST_FIRST(&sharing->holds) : NULL);
        free(sharing);
        free(batch->items[i]);
    }
    free(batch->items);
    *batch = (struct batch){0};
}

/* The reservation that the next item is to draw on. An item draws wholly, or not at all. */
static struct reservation *source_of(const struct books *books, const struct batch *batch,
                                     const struct lease *lease)
{
    const struct allocation *item = batch->items[batch->placed];
    struct reservation *own = lease->reservation;
    bool draws = own && !batch->spills && item->spec.heap == HEAP_DEVICE &&
                 !item->spec.is_wrapped &&
                 range_fits(own->active_bytes + batch->drawing_bytes, item_bytes(books, item),
                            own->size_bytes);
    return draws ? own : NULL;
}

static void note_placed(struct batch *batch, struct reservation *source)
{
    struct allocation *item = batch->items[batch->placed++];
    const struct span *span = item->slab ? item->slab->offsets : item->span;
    item->block.start = span->start;
    item->block.size = span->size;
    item->reservation = source;
    batch->drawing_bytes += source ? item->block.size : 0;
    batch->spills = false;
}

static gpupool_error *place_next(struct books *books, struct batch *batch,
                                 struct reservation *source, bool any_arena)
{
    struct allocation *item = batch->items[batch->placed];
    struct pool *pool = source ? &source->pool : &heap_of(books, item)->pool;
    uint64_t planned_start = batch->planned_start;
    batch->planned_start = NOWHERE;
    /* Meanwhile a sibling may have changed the item's source, and so its pool. */
    if (planned_start != NOWHERE && pool == batch->planned_pool)
        TRY(pool_take_at(pool, planned_start, item_bytes(books, item), &item->span));
    if (!item->span)
        TRY(pool_take(pool, item_bytes(books, item), item->spec.alignment, any_arena, &item->span));
    if (item->span)
        note_placed(batch, source);
    return NULL;
}

static gpupool_error *check_spec(const struct books *books, const struct allocation_spec *spec)
{
    TRY(books_require_heap(books, spec->heap));
    if ((spec->is_mappable || spec->is_wrapped) && !books->config.can_map[spec->heap])
        return error_new(STATUS_NOT_MAPPABLE,
                         "device %u cannot share memory of its %s heap with another process",
                         books->config.device_index, heap_name(spec->heap));
    return NULL;
}

gpupool_error *batch_place(struct books *books, struct batch *batch)
{
    struct lease *lease;
    TRY(lease_require(books, batch->viewer, batch->lease_id, &lease));
    for (size_t i = 0; i < batch->count && !batch->is_vetted; i++)
        TRY(check_spec(books, &batch->items[i]->spec));
    for (size_t i = batch->placed;
         i < batch->count && i == batch->placed && !needs_slab(batch->items[i]); i++)
        TRY(place_next(books, batch, source_of(books, batch, lease), false));
    return NULL;
}

static gpupool_error *refuse_at_limit(struct books *books, const struct batch *batch,
                                      const struct lease *lease, gpupool_error *error)
{
    if (!error_is(error, STATUS_LIMIT_EXCEEDED))
        return error;
    return event_record(books, EVENT_REFUSED,
                        holder_of(lease, batch_bytes(books, batch, HEAP_COUNT)),
                        batch->items[0]->spec.heap, error);
}

/* Whether the lease may have the batch, if so much of it draws on the reservation. */
static gpupool_error *check_allowed(struct books *books, const struct batch *batch,
                                    struct lease *lease, uint64_t drawing_bytes)
{
    uint64_t bytes = batch_bytes(books, batch, HEAP_COUNT), wrapped_bytes = 0;
    TRY(lease_check_limit(books, lease, bytes));
    TRY(share_check_quota(books, lease->share, holder_of(lease, bytes), bytes - drawing_bytes));

    for (size_t i = 0; i < batch->count; i++)
        wrapped_bytes += batch->items[i]->spec.is_wrapped ? batch->items[i]->spec.size_bytes : 0;
    uint64_t most = min_u64(lease->share->tenant->quota_bytes, MAX_WRAPPED_BYTES);
    if (wrapped_bytes && !range_fits(lease->share->wrapped_bytes, wrapped_bytes, most))
        return refuse_at_limit(books, batch, lease,
                               error_new(STATUS_LIMIT_EXCEEDED,
                                         "%s more of wrapped memory would pass the limit of %s",
                                         format_size(wrapped_bytes).text, format_size(most).text));
    return NULL;
}

static gpupool_error *lacks_memory(struct batch *batch, enum heap_kind heap)
{
    batch->short_heap = heap;
    return error_new(STATUS_OUT_OF_MEMORY, "out of memory");
}

/* A batch that cannot be had as a whole should not stir the pools first. */
static gpupool_error *vet(struct books *books, struct batch *batch, struct lease *lease)
{
    const struct reservation *own = lease->reservation;
    uint64_t drawable =
        own ? min_u64(own->size_bytes - own->active_bytes, batch_bytes(books, batch, HEAP_DEVICE))
            : 0;
    TRY(check_allowed(books, batch, lease, drawable));
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        uint64_t cached =
            heap_reserved_bytes(&books->heaps[kind]) - books->heaps[kind].usage.active_bytes;
        uint64_t needed = batch_bytes(books, batch, kind) - (kind == HEAP_DEVICE ? drawable : 0);
        if (needed > max_u64(books_available(books, kind), cached))
            return lacks_memory(batch, kind);
    }
    batch->is_vetted = true;
    return NULL;
}

static gpupool_error *plan_pooled(struct books *books, struct batch *batch,
                                  struct reservation *source, uint64_t room, struct plan *out)
{
    struct allocation *item = batch->items[batch->placed];
    enum heap_kind kind = item->spec.heap;
    struct pool *pool = batch->planned_pool = source ? &source->pool : &books->heaps[kind].pool;
    uint64_t bytes = item_bytes(books, item);

    TRY(plan_block(pool, bytes, item->spec.alignment, room, out, &batch->planned_start));
    item->was_miss |= out->count > 0;
    if (out->count == 0)
        TRY(place_next(books, batch, source, true));
    /* The device heap's cache may be all that stands in managed memory's way. */
    if (out->count == 0 && !item->span && kind == HEAP_MANAGED && !batch->keeps_to_cache &&
        room < books->config.heap_bytes[kind] - pool->reserved_bytes)
        TRY(plan_release(&books->heaps[HEAP_DEVICE].pool, bytes + pool->granule_bytes, out));
    return NULL;
}

/* Releases cache to make room for a slab, if that would be enough. */
static gpupool_error *plan_for_slab(struct books *books, const struct allocation *item,
                                    struct reservation *source, uint64_t room, struct plan *out)
{
    uint64_t bytes = item_bytes(books, item);
    if (source)
        return bytes <= room + pool_offer(&source->pool, NULL, 0).spare_bytes
                   ? plan_release(&source->pool, bytes - room, out)
                   : NULL;
    return bytes <= books_whole_bytes(books, item->spec.heap)
               ? books_plan_room(books, item->spec.heap, bytes, out)
               : NULL;
}

gpupool_error *batch_plan(struct books *books, struct batch *batch, struct plan *out,
                          struct slab **out_slab)
{
    struct lease *lease;
    *out = (struct plan){0};
    *out_slab = NULL;
    TRY(lease_require(books, batch->viewer, batch->lease_id, &lease));
    if (!batch->is_vetted)
        TRY(vet(books, batch, lease));

    struct allocation *item = batch->items[batch->placed];
    struct reservation *source = source_of(books, batch, lease);
    enum heap_kind kind = batch->short_heap = item->spec.heap;
    uint64_t room = batch->keeps_to_cache ? 0
                    : source              ? books_room_under(books, source)
                                          : books_room(books, kind);
    if (!needs_slab(item))
        TRY(plan_pooled(books, batch, source, room, out));
    else if (item_bytes(books, item) <= room)
        return refuse_at_limit(
            books, batch, lease,
            slab_new(books, lease->share->tenant, &item->spec, source, out_slab));
    else if (!batch->keeps_to_cache)
        TRY(plan_for_slab(books, item, source, room, out));

    if (out->count || item->span)
        return NULL;
    batch->spills = source != NULL;
    return source ? NULL : lacks_memory(batch, kind);
}

void batch_take_slab(struct books *books, struct batch *batch, struct slab *slab)
{
    struct allocation *item = batch->items[batch->placed];
    slab_count(books, slab);
    item->slab = slab;
    item->was_miss = true;
    note_placed(batch, slab->reservation);
}

static void commit_item(struct books *books, struct lease *lease, struct allocation *item)
{
    allocation_admit(books, lease->share, item);
    if (item->sharing) {
        struct hold *hold = LIST_FIRST(&item->sharing->holds);
        LIST_REMOVE(hold, in_sharing);
        item->sharing->share = lease->share;
        hold_add(books, hold, lease, item);
    } else {
        item->lease = lease;
        RB_INSERT(allocations_in_lease, &lease->allocations, item);
        lease_count_in(lease, item, true);
    }
}

static gpupool_error *charge_items(struct tenant *tenant, const struct batch *batch)
{
    uint64_t holds = 0;
    for (size_t i = 0; i < batch->count; i++)
        holds += batch->items[i]->sharing != NULL;
    if (!tenant_charge(&tenant->allocations, batch->count, MAX_ALLOCATIONS))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "%zu more allocations would pass the limit of %d; free some first",
                         batch->count, MAX_ALLOCATIONS);
    gpupool_error *error = holds ? holds_charge(tenant, holds) : NULL;
    if (error)
        tenant->allocations -= batch->count;
    return error;
}

gpupool_error *batch_commit(struct books *books, struct batch *batch, uint64_t *out_ids)
{
    struct lease *lease;
    TRY(lease_require(books, batch->viewer, batch->lease_id, &lease));
    TRY(check_allowed(books, batch, lease, batch->drawing_bytes));
    TRY(refuse_at_limit(books, batch, lease, charge_items(lease->share->tenant, batch)));

    for (size_t i = 0; i < batch->count; i++) {
        commit_item(books, lease, batch->items[i]);
        out_ids[i] = batch->items[i]->id;
    }
    batch->count = batch->placed = 0;
    return NULL;
}

void batch_abort(struct books *books, struct batch *batch)
{
    batch->planned_start = NOWHERE;
    batch->spills = batch->is_vetted = false;
    batch->drawing_bytes = 0;
    while (batch->placed)
        allocation_unplace(books, batch->items[--batch->placed]);
}

gpupool_error *batch_refuse(struct books *books, const struct batch *batch)
{
    struct lease *lease;
    TRY(lease_require(books, batch->viewer, batch->lease_id, &lease));
    enum heap_kind kind = batch->short_heap;
    uint64_t bytes = batch_bytes(books, batch, kind);
    bool is_mappable = batch->items[0]->spec.is_mappable;
    struct counters counters;
    char blocks[48] = "", reserved[96] = "", holders[DESCRIBED_HOLDERS_BYTES];

    books->heaps[kind].num_oom++;
    books_read_counters(books, &counters);
    const struct heap_counters *heap = &counters.heaps[kind];
    books_describe_holders(books, lease->share->tenant, kind, holders, sizeof holders);
    if (batch->count > 1)
        (void)snprintf(blocks, sizeof blocks, " for %zu blocks", batch->count);
    if (lease->reservation && kind == HEAP_DEVICE)
        (void)snprintf(
            reserved, sizeof reserved, "%s of the reservation is unused; beyond it, ",
            format_size(lease->reservation->size_bytes - lease->reservation->active_bytes).text);
    return event_record(
        books, EVENT_REFUSED, holder_of(lease, bytes), kind,
        error_new(
            STATUS_OUT_OF_MEMORY,
            "cannot allocate %s%s on the %s heap of device %u: %s%s%s of %s is available, and the "
            "largest %sblock is %s%s",
            format_size(bytes).text, blocks, heap_name(kind), books->config.device_index,
            batch->keeps_to_cache ? "the driver refused, though " : "", reserved,
            format_size(heap->available_bytes).text, format_size(heap->total_bytes).text,
            is_mappable ? "mappable " : "",
            format_size(is_mappable ? heap->largest_mappable_bytes : heap->largest_block_bytes)
                .text,
            holders));
}
