#include "server/core/alloc_batch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "server/core/cache/yield.h"
#include "server/core/internal.h"
#include "server/core/records.h"

static bool needs_dedicated(const struct allocation *item)
{
    return item->spec.is_mappable || item->spec.is_wrapped;
}

static uint64_t item_bytes(const struct ledger *ledger, const struct allocation *item)
{
    return spec_active_bytes(&item->spec, ledger->config.granule_bytes);
}

uint64_t alloc_batch_bytes(const struct ledger *ledger, const struct alloc_batch *batch,
                           enum heap_kind heap)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < batch->count; i++)
        if (heap == HEAP_COUNT || batch->items[i]->spec.heap == heap)
            bytes = add_ceiling(bytes, item_bytes(ledger, batch->items[i]));
    return bytes;
}

/* One with dedicated memory is shared from the start. Its hold waits in the list, so that the
 * commit cannot fail. */
static bool prepare_shared_owners(struct allocation *item)
{
    item->shared_owners = calloc(1, sizeof *item->shared_owners);
    if (!item->shared_owners)
        return false;
    struct hold *hold = malloc(sizeof *hold);
    if (!hold)
        return false;
    LIST_INSERT_HEAD(&item->shared_owners->holds, hold, in_owners);
    return true;
}

/* False without host memory. */
static bool add_item(struct alloc_batch *batch, const struct allocation_spec *spec)
{
    struct allocation *item = allocation_new(spec);
    if (!item)
        return false;
    batch->items[batch->count++] = item;
    return !needs_dedicated(item) || prepare_shared_owners(item);
}

gpupool_error *alloc_batch_init(struct alloc_batch *batch, struct scope scope, uint64_t lease_id,
                                const struct allocation_spec *specs, size_t count)
{
    *batch = (struct alloc_batch){.lease_id = lease_id,
                                  .scope = scope,
                                  .planned_start = NOWHERE,
                                  .items = calloc(count, sizeof(void *))};
    if (!batch->items)
        return error_no_memory();
    for (size_t i = 0; i < count; i++) {
        if (!add_item(batch, &specs[i])) {
            alloc_batch_destroy(batch);
            return error_no_memory();
        }
    }
    return NULL;
}

void alloc_batch_destroy(struct alloc_batch *batch)
{
    INVARIANT(batch->placed == 0);
    for (size_t i = 0; i < batch->count; i++) {
        struct shared_owners *owners = batch->items[i]->shared_owners;
        if (owners)
            free(LIST_FIRST(&owners->holds));
        free(owners);
        free(batch->items[i]);
    }
    free(batch->items);
    *batch = (struct alloc_batch){0};
}

/* The reservation that the next item is to draw on. An item draws wholly, or not at all. */
static struct reservation *source_of(const struct ledger *ledger, const struct alloc_batch *batch,
                                     const struct lease *lease)
{
    INVARIANT(batch->placed < batch->count);
    const struct allocation *item = batch->items[batch->placed];
    struct reservation *own = lease->reservation;
    bool draws = own && !batch->skips_reservation && item->spec.heap == HEAP_DEVICE &&
                 !item->spec.is_wrapped &&
                 range_fits(own->active_bytes + batch->drawing_bytes, item_bytes(ledger, item),
                            own->size_bytes);
    return draws ? own : NULL;
}

static void note_placed(struct alloc_batch *batch, struct reservation *source)
{
    INVARIANT(batch->placed < batch->count);
    struct allocation *item = batch->items[batch->placed++];
    const struct span *span = item->dedicated ? item->dedicated->offsets : item->span;
    item->block.start = span->start;
    item->block.size = span->size;
    item->reservation = source;
    if (source)
        batch->drawing_bytes += item->block.size;
    batch->lacks_small_extents = false;
    batch->skips_reservation = false;
}

static struct pool *pool_for(struct ledger *ledger, const struct allocation *item,
                             struct reservation *source)
{
    if (source)
        return &source->pool;
    return &heap_of(ledger, item)->pool;
}

static gpupool_error *place_next(struct ledger *ledger, struct alloc_batch *batch,
                                 struct reservation *source, bool any_arena)
{
    struct allocation *item = batch->items[batch->placed];
    struct pool *pool = pool_for(ledger, item, source);
    uint64_t planned_start = batch->planned_start;
    batch->planned_start = NOWHERE;
    /* Meanwhile another lease of the family may have changed the item's source, and so its pool. */
    if (planned_start != NOWHERE && pool == batch->planned_pool)
        TRY(pool_take_at(pool, planned_start, item_bytes(ledger, item), &item->span));
    if (!item->span)
        TRY(pool_take(pool, item_bytes(ledger, item), item->spec.alignment, any_arena,
                      &item->span));
    if (item->span)
        note_placed(batch, source);
    return NULL;
}

static gpupool_error *check_spec(const struct ledger *ledger, const struct alloc_batch *batch,
                                 const struct allocation_spec *spec)
{
    if (batch->is_confined && (spec->heap != HEAP_DEVICE || spec->is_wrapped))
        return error_new(STATUS_PERMISSION_DENIED,
                         "this lease has only its reservation, which is of the device heap, so it "
                         "cannot have %s memory",
                         spec->is_wrapped ? "wrapped" : heap_name(spec->heap));
    TRY(ledger_require_heap(ledger, spec->heap));
    if ((spec->is_mappable || spec->is_wrapped) && !ledger->config.can_map[spec->heap])
        return error_new(STATUS_NOT_MAPPABLE,
                         "device %u cannot share memory of its %s heap with another process",
                         ledger->config.device_index, heap_name(spec->heap));
    return NULL;
}

gpupool_error *alloc_batch_place(struct ledger *ledger, struct alloc_batch *batch)
{
    struct lease *lease;
    TRY(lease_require(ledger, batch->scope, batch->lease_id, &lease));
    batch->is_confined = lease_is_confined(lease);
    for (size_t i = 0; i < batch->count && !batch->is_prechecked; i++)
        TRY(check_spec(ledger, batch, &batch->items[i]->spec));
    while (batch->placed < batch->count && !needs_dedicated(batch->items[batch->placed])) {
        size_t placed_before = batch->placed;
        struct reservation *source = source_of(ledger, batch, lease);
        if (source || !batch->is_confined)
            TRY(place_next(ledger, batch, source, false));
        if (batch->placed == placed_before)
            break;
    }
    return NULL;
}

gpupool_error *alloc_batch_refuse_at_limit(struct ledger *ledger, const struct alloc_batch *batch,
                                           const struct lease *lease, gpupool_error *error)
{
    if (!error_is(error, STATUS_LIMIT_EXCEEDED))
        return error;
    return event_record(ledger, EVENT_REFUSED,
                        holder_of(lease, alloc_batch_bytes(ledger, batch, HEAP_COUNT)),
                        batch->items[0]->spec.heap, error);
}

static gpupool_error *lacks_memory(struct alloc_batch *batch, enum heap_kind heap)
{
    batch->short_heap = heap;
    batch->lacks_quota = false;
    return error_new(STATUS_OUT_OF_MEMORY, "out of memory");
}

static gpupool_error *refuse_at_quota(struct ledger *ledger, const struct alloc_batch *batch,
                                      const struct lease *lease)
{
    return account_refuse(ledger, lease->account,
                          holder_of(lease, alloc_batch_bytes(ledger, batch, HEAP_COUNT)),
                          batch->charged_bytes);
}

static gpupool_error *check_quota(struct ledger *ledger, struct alloc_batch *batch,
                                  const struct lease *lease, uint64_t bytes)
{
    batch->charged_bytes = bytes;
    if (account_has_quota(lease->account, bytes))
        return NULL;
    if (!lease->account->unused_evictables)
        return refuse_at_quota(ledger, batch, lease);
    batch->lacks_quota = true;
    return error_new(STATUS_OUT_OF_MEMORY, "out of quota");
}

/* Whether the lease may have the batch, if so much of it draws on the reservation. */
static gpupool_error *check_allowed(struct ledger *ledger, struct alloc_batch *batch,
                                    struct lease *lease, uint64_t drawing_bytes)
{
    uint64_t bytes = alloc_batch_bytes(ledger, batch, HEAP_COUNT), wrapped_bytes = 0;
    TRY(lease_check_limit(ledger, lease, bytes));
    TRY(check_quota(ledger, batch, lease, bytes - drawing_bytes));

    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i]->spec.is_wrapped)
            wrapped_bytes += batch->items[i]->spec.size_bytes;
    uint64_t most = min_u64(lease->account->tenant->quota_bytes, MAX_WRAPPED_BYTES);
    if (wrapped_bytes && !range_fits(lease->account->wrapped_bytes, wrapped_bytes, most))
        return alloc_batch_refuse_at_limit(
            ledger, batch, lease,
            error_new(STATUS_LIMIT_EXCEEDED, "%s more of wrapped memory would pass the limit of %s",
                      format_size(wrapped_bytes).text, format_size(most).text));
    return NULL;
}

/* A batch that cannot be had as a whole should not make the pools change first. */
static gpupool_error *precheck(struct ledger *ledger, struct alloc_batch *batch,
                               struct lease *lease)
{
    const struct reservation *own = lease->reservation;
    uint64_t drawable = 0;
    batch->lacks_small_extents = false;
    if (own)
        drawable = min_u64(own->size_bytes - own->active_bytes,
                           alloc_batch_bytes(ledger, batch, HEAP_DEVICE));
    if (batch->is_confined && drawable < alloc_batch_bytes(ledger, batch, HEAP_DEVICE))
        return lacks_memory(batch, HEAP_DEVICE);
    TRY(check_allowed(ledger, batch, lease, drawable));
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        uint64_t cached =
            heap_reserved_bytes(&ledger->heaps[kind]) - ledger->heaps[kind].usage.active_bytes;
        uint64_t needed = alloc_batch_bytes(ledger, batch, kind);
        if (kind == HEAP_DEVICE)
            SUBTRACT(needed, drawable);
        if (needed > max_u64(ledger_available(ledger, kind), cached))
            return lacks_memory(batch, kind);
    }
    batch->is_prechecked = true;
    return NULL;
}

static gpupool_error *plan_pooled(struct ledger *ledger, struct alloc_batch *batch,
                                  struct reservation *source, uint64_t room, struct plan *out)
{
    struct allocation *item = batch->items[batch->placed];
    enum heap_kind kind = item->spec.heap;
    struct pool *pool = pool_for(ledger, item, source);
    uint64_t bytes = item_bytes(ledger, item);

    batch->planned_pool = pool;
    TRY(plan_block(pool, bytes, item->spec.alignment, room, out, &batch->planned_start));
    if (ledger->config.saves_small_extents[kind] &&
        plan_count_new_small_extents(out) > batch->small_extents_left) {
        plan_commit(out, 0);
        TRY(plan_block_on_large(pool, bytes, item->spec.alignment, room, out,
                                &batch->planned_start));
        batch->lacks_small_extents = batch->planned_start == NOWHERE;
    }
    if (out->count > 0)
        item->was_miss = true;
    if (out->count == 0 && !batch->can_wait)
        TRY(place_next(ledger, batch, source, true));
    /* The device heap's cache may be all that keeps managed memory from growing. */
    if (out->count == 0 && !item->span && kind == HEAP_MANAGED && !batch->keeps_to_cache &&
        room < ledger->config.heap_bytes[kind] - pool->reserved_bytes)
        TRY(plan_release(&ledger->heaps[HEAP_DEVICE].pool, bytes + pool->granule_bytes, out));
    return NULL;
}

/* Releases cache to make room for dedicated memory, if that would be enough. */
static gpupool_error *plan_for_dedicated(struct ledger *ledger, const struct allocation *item,
                                         struct reservation *source, uint64_t room,
                                         struct plan *out)
{
    uint64_t bytes = item_bytes(ledger, item);
    if (source && bytes <= room + pool_offer(&source->pool, NULL, 0).spare_bytes)
        return plan_release(&source->pool, bytes - room, out);
    if (!source && bytes <= ledger_whole_bytes(ledger, item->spec.heap))
        return ledger_plan_room(ledger, item->spec.heap, bytes, out);
    return NULL;
}

/* What the batch may ask of the driver for its next item. */
static uint64_t room_for(const struct ledger *ledger, const struct alloc_batch *batch,
                         const struct reservation *source)
{
    if (batch->keeps_to_cache)
        return 0;
    if (source)
        return ledger_room_under(ledger, source);
    return ledger_room(ledger, batch->items[batch->placed]->spec.heap);
}

gpupool_error *alloc_batch_plan(struct ledger *ledger, struct alloc_batch *batch, struct plan *out,
                                struct dedicated **out_dedicated)
{
    struct lease *lease;
    *out = (struct plan){0};
    *out_dedicated = NULL;
    TRY(lease_require(ledger, batch->scope, batch->lease_id, &lease));
    if (!batch->is_prechecked)
        TRY(precheck(ledger, batch, lease));

    struct allocation *item = batch->items[batch->placed];
    struct reservation *source = source_of(ledger, batch, lease);
    enum heap_kind kind = item->spec.heap;
    uint64_t room = room_for(ledger, batch, source);
    batch->short_heap = kind;
    batch->lacks_quota = false;
    if (batch->is_confined && !source)
        return lacks_memory(batch, kind);
    if (batch->can_wait && needs_dedicated(item) &&
        lease->account->tenant->dedicated_count >= MAX_DEDICATED)
        return lacks_memory(batch, kind);
    if (!needs_dedicated(item))
        TRY(plan_pooled(ledger, batch, source, room, out));
    else if (item_bytes(ledger, item) <= room)
        return alloc_batch_refuse_at_limit(
            ledger, batch, lease,
            dedicated_new(ledger, lease->account->tenant, &item->spec, source, out_dedicated));
    else if (!batch->keeps_to_cache)
        TRY(plan_for_dedicated(ledger, item, source, room, out));

    if (out->count || item->span)
        return NULL;
    batch->skips_reservation = source && !batch->can_wait;
    if (!batch->skips_reservation)
        return lacks_memory(batch, kind);
    return NULL;
}

void alloc_batch_take_dedicated(struct ledger *ledger, struct alloc_batch *batch,
                                struct dedicated *dedicated)
{
    struct allocation *item = batch->items[batch->placed];
    INVARIANT(needs_dedicated(item) && item->spec.heap == dedicated->heap);
    dedicated_admit(ledger, dedicated);
    item->dedicated = dedicated;
    item->was_miss = true;
    note_placed(batch, dedicated->reservation);
}

static void commit_item(struct ledger *ledger, struct lease *lease, struct allocation *item)
{
    INVARIANT(!lease_is_confined(lease) || item->reservation == lease->reservation);
    allocation_admit(ledger, lease->account, item);
    if (item->shared_owners) {
        struct hold *hold = LIST_FIRST(&item->shared_owners->holds);
        LIST_REMOVE(hold, in_owners);
        item->shared_owners->account = lease->account;
        hold_add(ledger, hold, lease, item);
    } else {
        item->lease = lease;
        RB_INSERT(allocations_in_lease, &lease->allocations, item);
        lease_count_in(lease, item, LEDGER_ADD);
    }
    record_allocation(ledger, item);
}

static gpupool_error *charge_items(struct tenant *tenant, const struct alloc_batch *batch)
{
    uint64_t holds = 0;
    for (size_t i = 0; i < batch->count; i++)
        if (batch->items[i]->shared_owners)
            holds++;
    if (!tenant_charge(&tenant->allocations, batch->count, MAX_ALLOCATIONS))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "%zu more allocations would pass the limit of %d; free some first",
                         batch->count, MAX_ALLOCATIONS);
    if (holds == 0)
        return NULL;
    gpupool_error *error = holds_charge(tenant, holds);
    if (error)
        SUBTRACT(tenant->allocations, batch->count);
    return error;
}

gpupool_error *alloc_batch_commit(struct ledger *ledger, struct alloc_batch *batch,
                                  uint64_t *out_ids)
{
    INVARIANT(batch->placed == batch->count);
    struct lease *lease;
    TRY(lease_require(ledger, batch->scope, batch->lease_id, &lease));
    TRY(check_allowed(ledger, batch, lease, batch->drawing_bytes));
    struct receipt *receipt = NULL;
    TRY(receipt_prepare(ledger, &batch->call, &receipt));
    gpupool_error *error = charge_items(lease->account->tenant, batch);
    if (error) {
        receipt_discard(receipt);
        return alloc_batch_refuse_at_limit(ledger, batch, lease, error);
    }
    for (size_t i = 0; i < batch->count; i++) {
        batch->items[i]->origin = batch->origin;
        commit_item(ledger, lease, batch->items[i]);
        out_ids[i] = batch->items[i]->id;
    }
    receipt_issue(ledger, receipt, (struct iovec){out_ids, batch->count * sizeof *out_ids});
    cache_yield_to_account(ledger, lease->account);
    batch->count = 0;
    batch->placed = 0;
    return NULL;
}

void alloc_batch_abort(struct ledger *ledger, struct alloc_batch *batch)
{
    batch->planned_start = NOWHERE;
    batch->skips_reservation = false;
    batch->is_prechecked = false;
    batch->drawing_bytes = 0;
    while (batch->placed)
        allocation_unplace(ledger, batch->items[--batch->placed]);
}

/* A lack of managed memory may come with one of the device heap, which it lies beside. */
static enum heap_kind heap_lacked(unsigned lacks)
{
    if (lacks & lack_of_memory(HEAP_MANAGED))
        return HEAP_MANAGED;
    return (enum heap_kind)__builtin_ctz(lacks);
}

/* The guest is at fault only if its reservation is as it was promised. */
static gpupool_error *refuse_confined(struct ledger *ledger, const struct alloc_batch *batch,
                                      const struct lease *lease, uint64_t bytes)
{
    const struct reservation *own = lease->reservation;
    uint64_t taken_bytes = own->undrawn_bytes - ledger_room_under(ledger, own);
    if (!taken_bytes ||
        !range_fits(own->active_bytes + own->credited_bytes, bytes, own->size_bytes))
        return lease_refuse_beyond_reservation(ledger, lease, bytes);
    ledger->heaps[HEAP_DEVICE].num_oom++;
    return event_record_shortage(
        ledger, batch->scope, holder_of(lease, bytes), HEAP_DEVICE,
        error_new(STATUS_OUT_OF_MEMORY,
                  "cannot allocate %s in the reservation of lease %" PRIu64
                  ": processes on device %u have taken %s of its room through CUDA",
                  format_size(bytes).text, own->lease->id, ledger->config.device_index,
                  format_size(taken_bytes).text));
}

gpupool_error *alloc_batch_refuse(struct ledger *ledger, struct alloc_batch *batch, unsigned lacks)
{
    INVARIANT(lacks && batch->placed == 0);
    struct lease *lease;
    TRY(lease_require(ledger, batch->scope, batch->lease_id, &lease));
    if (lacks == LACK_OF_QUOTA)
        return refuse_at_quota(ledger, batch, lease);
    enum heap_kind kind = heap_lacked(lacks);
    batch->short_heap = kind;
    uint64_t bytes = alloc_batch_bytes(ledger, batch, kind);
    if (batch->lacks_small_extents)
        return alloc_batch_refuse_at_limit(
            ledger, batch, lease,
            error_new(STATUS_LIMIT_EXCEEDED,
                      "cannot allocate %s: there is room for it only in small extents, and the "
                      "daemon's ulimit -n lets its vault keep no more of those; raise it",
                      format_size(bytes).text));
    if (batch->is_confined)
        return refuse_confined(ledger, batch, lease, bytes);
    bool is_mappable = batch->items[0]->spec.is_mappable;
    struct counters counters;
    char blocks[48] = "", reserved[96] = "", holders[DESCRIBED_HOLDERS_BYTES];

    ledger->heaps[kind].num_oom++;
    ledger_read_counters(ledger, &counters);
    const struct heap_counters *heap = &counters.heaps[kind];
    ledger_describe_holders(ledger, tenant_scope(lease->account->tenant), kind, holders,
                            sizeof holders);
    if (batch->count > 1)
        (void)snprintf(blocks, sizeof blocks, " for %zu blocks", batch->count);
    if (lease->reservation && kind == HEAP_DEVICE)
        (void)snprintf(
            reserved, sizeof reserved, "%s of the reservation is unused; beyond it, ",
            format_size(lease->reservation->size_bytes - lease->reservation->active_bytes).text);
    const char *cause = batch->keeps_to_cache ? "the driver refused, though " : "";
    uint64_t largest = heap->largest_block_bytes;
    if (is_mappable)
        largest = heap->largest_mappable_bytes;
    return event_record_shortage(
        ledger, batch->scope, holder_of(lease, bytes), kind,
        error_new(
            STATUS_OUT_OF_MEMORY,
            "cannot allocate %s%s on the %s heap of device %u: %s%s%s of %s is available, and the "
            "largest %sblock is %s%s",
            format_size(bytes).text, blocks, heap_name(kind), ledger->config.device_index, cause,
            reserved, format_size(heap->available_bytes).text, format_size(heap->total_bytes).text,
            is_mappable ? "mappable " : "", format_size(largest).text, holders));
}
