#include "server/core/allocation.h"

#include <stdlib.h>

#include "server/core/internal.h"
#include "server/core/records.h"

#define CLEAR_RETRY_TIME (2 * SECOND)

uint64_t spec_active_bytes(const struct allocation_spec *spec, uint64_t granule_bytes)
{
    if (spec->is_wrapped)
        return 0;
    if (spec->is_mappable)
        return round_up(spec->size_bytes, granule_bytes);
    return round_up(spec->size_bytes, BLOCK_UNIT_BYTES);
}

struct allocation *allocation_new(const struct allocation_spec *spec)
{
    size_t text_bytes = strlen(spec->label) + strlen(spec->element_type) + 2;
    struct allocation *allocation =
        calloc(1, max_u64(sizeof *allocation, offsetof(struct allocation, text) + text_bytes));
    if (!allocation)
        return NULL;
    char *type = stpcpy(allocation->text, spec->label) + 1;
    stpcpy(type, spec->element_type);
    allocation->spec = *spec;
    allocation->spec.label = allocation->text;
    allocation->spec.element_type = type;
    return allocation;
}

static void count_in_ledger(struct ledger *ledger, struct tenant_account *account,
                            const struct allocation *allocation, enum ledger_change change)
{
    if (allocation->spec.is_wrapped) {
        count_change(&ledger->activity.wrapped_allocs, change, 1);
        count_change(&ledger->activity.wrapped_bytes, change, allocation->spec.size_bytes);
        count_change(&account->wrapped_bytes, change, allocation->spec.size_bytes);
        return;
    }
    struct heap *heap = heap_of(ledger, allocation);
    uint64_t bytes = allocation->block.size;
    usage_change(&heap->usage, change, usage_of(allocation));
    if (is_outer(allocation))
        count_change(&heap->outer_active_bytes, change, bytes);
    if (allocation->reservation)
        count_change(&allocation->reservation->active_bytes, change, bytes);
    /* A live reservation is charged to its tenant as a whole. */
    if (!is_in_live_reservation(allocation))
        count_change(&account->used_bytes, change, bytes);
}

void allocation_count_in(struct ledger *ledger, struct tenant_account *account,
                         const struct allocation *allocation)
{
    count_in_ledger(ledger, account, allocation, LEDGER_ADD);
}

void allocation_admit(struct ledger *ledger, struct tenant_account *account,
                      struct allocation *allocation)
{
    INVARIANT(allocation->id == 0 && (allocation->span || allocation->dedicated));
    free(allocation->span);
    do
        allocation->id = ledger_random_id(ledger);
    while (RB_INSERT(allocations_by_id, &account->allocations, allocation));
    allocation_count_in(ledger, account, allocation);
    if (allocation->spec.is_wrapped)
        return;

    struct heap *heap = heap_of(ledger, allocation);
    RB_INSERT(allocations_by_offset, &heap->allocations, allocation);
    heap->peak_active_bytes = max_u64(heap->peak_active_bytes, heap->usage.active_bytes);
    if (allocation->was_miss)
        heap->pool_misses++;
    else
        heap->pool_hits++;
}

void allocation_discharge(struct ledger *ledger, struct tenant_account *account,
                          struct allocation *allocation)
{
    INVARIANT(allocation_is_live(allocation) && allocation_account(allocation) == account);
    count_in_ledger(ledger, account, allocation, LEDGER_REMOVE);
    SUBTRACT(account->tenant->allocations, 1);
}

/* Takes the span, which dedicated memory does not need. */
static void give_back(struct ledger *ledger, struct dedicated *dedicated, struct pool *pool,
                      struct reservation *source, struct span *span)
{
    if (dedicated) {
        dedicated_drop(ledger, dedicated);
        free(span);
    } else {
        pool_give(pool, span, ledger->now);
    }
    if (source)
        reservation_review(ledger, source);
}

void allocation_unplace(struct ledger *ledger, struct allocation *item)
{
    INVARIANT(item->id == 0);
    give_back(ledger, item->dedicated, pool_of(ledger, item), item->reservation, item->span);
    item->span = NULL;
    item->dedicated = NULL;
    item->reservation = NULL;
}

/* Its memory is clean. This must not fail, so the struct becomes the span. */
static void allocation_end(struct ledger *ledger, struct allocation *allocation)
{
    INVARIANT(!allocation->pins && !allocation->lease && !allocation->shared_owners);
    _Static_assert(sizeof(struct allocation) >= sizeof(struct span), "it has to fit");
    struct dedicated *dedicated = allocation->dedicated;
    struct pool *pool = pool_of(ledger, allocation);
    struct reservation *source = allocation->reservation;
    struct span span = {.start = allocation->block.start, .size = allocation->block.size};
    memcpy(allocation, &span, sizeof span);
    give_back(ledger, dedicated, pool, source, (struct span *)(void *)allocation);
}

void allocation_retire(struct ledger *ledger, struct tenant_account *account,
                       struct allocation *allocation)
{
    INVARIANT(allocation->lease ||
              (!allocation->shared_owners->hold_count &&
               !allocation->shared_owners->mapping_count && !allocation->shared_owners->name));
    journal_erase(ledger->journal, &allocation->record);
    RB_REMOVE(allocations_by_id, &account->allocations, allocation);
    if (!allocation->spec.is_wrapped)
        RB_REMOVE(allocations_by_offset, &heap_of(ledger, allocation)->allocations, allocation);
    if (allocation->lease) {
        RB_REMOVE(allocations_in_lease, &allocation->lease->allocations, allocation);
        lease_count_in(allocation->lease, allocation, LEDGER_REMOVE);
    }
    free(allocation->shared_owners);
    allocation->shared_owners = NULL;
    allocation->lease = NULL;
    allocation_send_back(ledger, allocation);
}

void allocation_send_back(struct ledger *ledger, struct allocation *allocation)
{
    if (allocation->dirty.count || allocation->pins) {
        STAILQ_INSERT_TAIL(&ledger->retired, allocation, in_retired);
        ledger->retired_count++;
    } else {
        allocation_end(ledger, allocation);
    }
}

gpupool_error *allocation_of_hole(struct pool *pool, struct interval hole, struct allocation **out)
{
    uint64_t size = hole.end - hole.start, peak_out_bytes = pool->peak_out_bytes;
    struct allocation *allocation = allocation_new(&(struct allocation_spec){
        .size_bytes = size, .alignment = 1, .heap = pool->heap, .label = "", .element_type = ""});
    if (!allocation)
        return error_no_memory();
    gpupool_error *error = pool_take_at(pool, hole.start, size, &allocation->span);
    if (error) {
        free(allocation);
        return error;
    }
    INVARIANT(allocation->span);
    free(allocation->span);
    pool->peak_out_bytes = peak_out_bytes;
    allocation->block.start = hole.start;
    allocation->block.size = size;
    *out = allocation;
    return NULL;
}

void allocation_finish_clear(struct ledger *ledger, bool is_clean)
{
    struct allocation *allocation = STAILQ_FIRST(&ledger->retired);
    INVARIANT(allocation && !allocation->pins);
    STAILQ_REMOVE_HEAD(&ledger->retired, in_retired);
    SUBTRACT(ledger->retired_count, 1);
    if (is_clean || allocation->dedicated) {
        allocation_end(ledger, allocation);
    } else {
        pool_of(ledger, allocation)->unusable_bytes += allocation->block.size;
        if (STAILQ_EMPTY(&ledger->uncleared))
            ledger->clears_again_at = ledger->now + CLEAR_RETRY_TIME;
        STAILQ_INSERT_TAIL(&ledger->uncleared, allocation, in_retired);
    }
}

void allocation_retry_clears(struct ledger *ledger)
{
    while (!STAILQ_EMPTY(&ledger->uncleared)) {
        struct allocation *allocation = STAILQ_FIRST(&ledger->uncleared);
        STAILQ_REMOVE_HEAD(&ledger->uncleared, in_retired);
        SUBTRACT(pool_of(ledger, allocation)->unusable_bytes, allocation->block.size);
        dirty_mark(&allocation->dirty, (struct interval){0, allocation->block.size});
        STAILQ_INSERT_TAIL(&ledger->retired, allocation, in_retired);
        ledger->retired_count++;
    }
}

static struct allocation *find_plain(struct lease *lease, uint64_t id)
{
    return RB_FIND(allocations_in_lease, &lease->allocations, &(struct allocation){.id = id});
}

static struct hold *find_hold(struct lease *lease, uint64_t id)
{
    return RB_FIND(holds_in_lease, &lease->holds, &(struct hold){.allocation_id = id});
}

void allocation_note_origin(struct ledger *ledger, struct lease *lease,
                            struct allocation *const *allocations, size_t count,
                            struct origin origin)
{
    for (size_t i = 0; i < count && origin.session_id; i++) {
        struct hold *hold = find_hold(lease, allocations[i]->id);
        if (!hold)
            continue;
        hold->origin = origin;
        record_hold(ledger, hold);
    }
}

bool allocation_has_origin(struct lease *lease, const struct allocation *allocation,
                           struct origin origin)
{
    const struct hold *hold = find_hold(lease, allocation->id);
    return origins_match(allocation->origin, origin) ||
           (hold && origins_match(hold->origin, origin));
}

void allocation_let_go(struct ledger *ledger, struct lease *lease, uint64_t id)
{
    INVARIANT(!lease->ended);
    struct allocation *plain = find_plain(lease, id);
    if (plain) {
        allocation_discharge(ledger, lease->account, plain);
        allocation_retire(ledger, lease->account, plain);
        return;
    }
    struct hold *hold = find_hold(lease, id);
    if (hold)
        hold_drop(ledger, hold);
}

struct allocation *allocation_find(struct lease *lease, uint64_t id)
{
    struct allocation *plain = find_plain(lease, id);
    if (plain)
        return plain;
    struct hold *hold = find_hold(lease, id);
    return hold ? hold->allocation : NULL;
}

static struct allocation *earlier(struct allocation *a, struct allocation *b)
{
    if (!a || (b && b->id < a->id))
        return b;
    return a;
}

struct allocation *allocation_after_in(struct lease *lease, uint64_t id)
{
    uint64_t next = add_ceiling(id, 1);
    struct hold *hold =
        RB_NFIND(holds_in_lease, &lease->holds, &(struct hold){.allocation_id = next});
    struct allocation *plain =
        RB_NFIND(allocations_in_lease, &lease->allocations, &(struct allocation){.id = next});
    if (!hold)
        return plain;
    return earlier(plain, hold->allocation);
}

struct allocation *allocation_after(struct ledger *ledger, struct scope scope, uint64_t id)
{
    struct allocation key = {.id = add_ceiling(id, 1)}, *first = NULL;
    FOR_EACH_ACCOUNT (account, ledger, scope)
        first = earlier(first, RB_NFIND(allocations_by_id, &account->allocations, &key));
    return first;
}

struct allocation *allocation_from(struct heap *heap, uint64_t offset)
{
    struct allocation key = {.block.start = offset};
    return RB_NFIND(allocations_by_offset, &heap->allocations, &key);
}

uint64_t allocation_address(struct ledger *ledger, const struct allocation *allocation)
{
    if (allocation->dedicated)
        return allocation->dedicated->address;
    return pool_of(ledger, allocation)->base + allocation->block.start;
}

gpupool_error *allocation_resolve(struct ledger *ledger, const struct alloc_range *range,
                                  struct allocation **out)
{
    struct lease *lease;
    TRY(lease_require(ledger, range->scope, range->lease_id, &lease));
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
    if (range->is_target && allocation->shared_owners && allocation->shared_owners->is_sealed)
        return error_new(STATUS_SEALED, "allocation %" PRIu64 " is sealed, and so read-only",
                         allocation->id);
    *out = allocation;
    return NULL;
}

void allocation_pin(struct allocation *allocation, const struct alloc_range *range)
{
    INVARIANT(allocation_is_live(allocation) && allocation->pins < UINT16_MAX);
    allocation->pins++;
    if (!range->is_target)
        return;
    allocation->write_pins++;
    /* Before any byte moves, so that a piece which fails half-way is still cleared. */
    if (!allocation->dedicated)
        dirty_mark(&allocation->dirty,
                   (struct interval){range->offset, range->offset + range->size_bytes});
}

void allocation_unpin(struct allocation *allocation, const struct alloc_range *range)
{
    SUBTRACT(allocation->pins, 1);
    if (range->is_target)
        SUBTRACT(allocation->write_pins, 1);
}
