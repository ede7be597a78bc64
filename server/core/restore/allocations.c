/* There may be millions, and to put each into three trees at random would take seconds. So they
 * are made in the order of their addresses, and then linked in the order of their ids. */
#include "server/core/restore/allocations.h"

#include <stdlib.h>

#include "server/core/internal.h"
#include "server/core/restore/pools.h"
#include "server/core/trees.h"

/* Above these bits, the order of making has the pool. */
enum { ADDRESS_BITS = 44 };

static gpupool_error *read_spec(const struct restore *restore, struct saved_record record,
                                struct allocation_spec *out)
{
    const struct stored_allocation *stored = record.bytes;
    struct record_tail tail = record_tail_of(record, sizeof *stored);
    *out = (struct allocation_spec){.size_bytes = stored->size_bytes,
                                    .alignment = stored->alignment,
                                    .element_size = stored->element_size,
                                    .heap = (enum heap_kind)stored->heap,
                                    .is_mappable = stored->flags & STORED_MAPPABLE,
                                    .is_wrapped = stored->flags & STORED_WRAPPED};
    out->label = record_take_text(&tail, MAX_LABEL_BYTES);
    out->element_type = record_take_text(&tail, MAX_LABEL_BYTES);
    bool is_dedicated = out->is_mappable || out->is_wrapped;
    if (tail.is_overrun || !restore_is_own_id(restore, stored->id) || out->size_bytes == 0 ||
        out->size_bytes > MAX_SAVED_BYTES || !is_power_of_two(out->alignment) ||
        (is_dedicated && !(stored->flags & STORED_SHARED)) ||
        (out->is_wrapped && (out->is_mappable || stored->reservation)))
        return saved_damage("an allocation is impossible");
    return NULL;
}

/* ---- Its memory. NOT_FOUND if that is gone. ---- */

static gpupool_error *take_dedicated(struct restore *restore,
                                     const struct stored_allocation *stored, struct tenant *tenant,
                                     struct allocation *allocation)
{
    struct ledger *ledger = restore->ledger;
    struct dedicated *dedicated = NULL;
    TRY(restore_check_draw(allocation->reservation,
                           spec_active_bytes(&allocation->spec, ledger->config.granule_bytes)));
    TRY(dedicated_new(ledger, tenant, &allocation->spec, allocation->reservation, &dedicated));
    dedicated->key = stored->start_or_key;
    dedicated->export_key = stored->export_key;
    gpupool_error *error =
        restore->memory.adopt_dedicated(restore->memory.state, dedicated, stored->size_bytes);
    if (error) {
        dedicated_free(ledger, dedicated);
        return error;
    }
    dedicated_admit(ledger, dedicated);
    allocation->dedicated = dedicated;
    allocation->block.start = dedicated->offsets->start;
    allocation->block.size = dedicated->offsets->size;
    return NULL;
}

static gpupool_error *take_block(struct pool_place place, struct allocation *allocation)
{
    uint64_t size = spec_active_bytes(&allocation->spec, place.pool->granule_bytes);
    if (!range_fits(place.start, size, ARENA_COUNT * place.pool->arena_bytes) ||
        place.start % max_u64(allocation->spec.alignment, BLOCK_UNIT_BYTES) != 0)
        return saved_damage("an allocation lies where none can");
    struct span *block = NULL;
    TRY(pool_take_at(place.pool, place.start, size, &block));
    if (block) {
        free(block);
        allocation->block.start = place.start;
        allocation->block.size = size;
        /* The journal does not say what was written, so its end must clear all of it. */
        dirty_mark(&allocation->dirty, (struct interval){0, size});
        return NULL;
    }
    const struct span *gap =
        span_set_last_before(&pool_arena_at(place.pool, place.start)->unbacked, place.start + size);
    if (gap && span_end(gap) > place.start)
        return error_new(STATUS_NOT_FOUND, "its extents are gone");
    return saved_damage("two allocations overlap");
}

/* ---- Making and linking ---- */

/* It leaves *out_account NULL for one whose lease had ended. */
static gpupool_error *find_owner(struct restore *restore, const struct stored_allocation *stored,
                                 struct tenant_account **out_account, struct lease **out_lease)
{
    if (stored->flags & STORED_SHARED)
        return restore_account(restore, stored->owner, true, out_account);
    const struct reference *reference = restore_find(restore, RECORD_LEASE, stored->owner);
    if (reference) {
        *out_lease = reference->thing;
        *out_account = (*out_lease)->account;
    }
    return NULL;
}

static gpupool_error *fill_in(struct restore *restore, const struct stored_allocation *stored,
                              struct tenant_account *account, struct allocation *allocation)
{
    struct pool_place place = {0};
    TRY(restore_find_place(restore, stored->heap, stored->reservation, stored->start_or_key,
                           &place));
    if (place.reservation &&
        (place.reservation->account != account ||
         (allocation->lease && allocation->lease->reservation != place.reservation)))
        return saved_damage("an allocation draws on another's reservation");
    allocation->id = stored->id;
    allocation->origin = (struct origin){stored->session_id, stored->epoch};
    allocation->reservation = place.reservation;
    if (!allocation->lease) {
        allocation->shared_owners = malloc(sizeof *allocation->shared_owners);
        if (!allocation->shared_owners)
            return error_no_memory();
        *allocation->shared_owners =
            (struct shared_owners){.account = account, .is_sealed = stored->flags & STORED_SEALED};
    }
    if (allocation->spec.is_mappable || allocation->spec.is_wrapped)
        return take_dedicated(restore, stored, account->tenant, allocation);
    return take_block(place, allocation);
}

/* It leaves *out NULL for one that is free or lost. */
static gpupool_error *make(struct restore *restore, struct saved_record record,
                           struct allocation **out)
{
    struct ledger *ledger = restore->ledger;
    struct allocation_spec spec;
    struct tenant_account *account = NULL;
    struct lease *lease = NULL;
    TRY(read_spec(restore, record, &spec));
    TRY(find_owner(restore, record.bytes, &account, &lease));
    if (!account)
        return NULL;
    struct allocation *allocation = allocation_new(&spec);
    if (!allocation)
        return error_no_memory();
    allocation->lease = lease;
    gpupool_error *error = fill_in(restore, record.bytes, account, allocation);
    if (error) {
        free(allocation->shared_owners);
        free(allocation);
        if (!error_is(error, STATUS_NOT_FOUND))
            return error;
        error_free(error);
        if (lease)
            lease->has_lost_memory = true;
        return NULL;
    }

    account->tenant->allocations++;
    allocation_count_in(ledger, account, allocation);
    if (lease)
        lease_count_in(lease, allocation, LEDGER_ADD);
    else
        restore->shared[restore->shared_count++] = allocation;
    if (!spec.is_wrapped)
        RB_INSERT(allocations_by_offset, &heap_of(ledger, allocation)->allocations, allocation);
    record_allocation(ledger, allocation);
    *out = allocation;
    return NULL;
}

/* False if its id is taken. It then gets another, so that the ledger can still be destroyed. */
static bool link_by_id(struct ledger *ledger, struct allocation *allocation)
{
    uint64_t id = allocation->id;
    while (RB_INSERT(allocations_by_id, &allocation_account(allocation)->allocations, allocation))
        allocation->id = ledger_random_id(ledger);
    if (allocation->lease)
        RB_INSERT(allocations_in_lease, &allocation->lease->allocations, allocation);
    return allocation->id == id;
}

static gpupool_error *make_and_link(struct restore *restore, const struct saved_list *list,
                                    struct ranked *order, struct allocation **made)
{
    for (size_t i = 0; i < list->count; i++) {
        const struct stored_allocation *stored = list->items[i].bytes;
        order[i] = (struct ranked){(stored->reservation << ADDRESS_BITS) + stored->start_or_key, i};
    }
    ranked_sort(order, list->count);

    gpupool_error *error = NULL;
    size_t made_count = 0;
    for (size_t i = 0; i < list->count && !error; i++) {
        struct allocation *allocation = NULL;
        error = make(restore, list->items[order[i].index], &allocation);
        if (allocation) {
            order[made_count] = (struct ranked){allocation->id, made_count};
            made[made_count++] = allocation;
        }
    }
    ranked_sort(order, made_count);
    for (size_t i = 0; i < made_count; i++)
        if (!link_by_id(restore->ledger, made[order[i].index]) && !error)
            error = saved_damage("two allocations have one id");
    return error;
}

gpupool_error *restore_allocations(struct restore *restore)
{
    const struct saved_list *list = &restore->saved->lists[RECORD_ALLOCATION];
    struct ranked *order = calloc(list->count + 1, sizeof *order);
    struct allocation **made = calloc(list->count + 1, sizeof(void *));
    restore->shared = calloc(list->count + 1, sizeof(void *));
    gpupool_error *error;
    if (order && made && restore->shared)
        error = make_and_link(restore, list, order, made);
    else
        error = error_no_memory();
    free(order);
    free(made);
    return error;
}
