#include "server/core/check.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/cache/check.h"
#include "server/core/internal.h"

/* What the allocations themselves say of one heap. */
struct heap_count {
    struct span_set blocks; /* Copies, by offset, to find overlaps. */
    struct usage live;
    uint64_t outer_active_bytes, orphaned_bytes, dedicated_bytes, pooled_bytes;
};

struct recount {
    struct ledger *ledger;
    struct heap_count heaps[HEAP_COUNT];
    uint64_t drawing_bytes, drawing_dedicated_bytes; /* Under any reservation. */
    uint64_t unreclaimed, leases, names, mappings, wrapped_bytes, wrapped_count;
    const char *fault;
};

static void expect(struct recount *recount, bool holds, const char *otherwise)
{
    if (!holds && !recount->fault)
        recount->fault = otherwise;
}

static bool overlaps(struct span_set *set, uint64_t start, uint64_t size)
{
    struct span *last = span_set_last_before(set, start + size);
    return last && span_end(last) > start;
}

static void count_dedicated(struct recount *recount, const struct dedicated *dedicated)
{
    expect(recount, dedicated->is_counted != dedicated->is_wrapped,
           "dedicated memory is counted wrongly");
    if (dedicated->is_counted)
        recount->heaps[dedicated->heap].dedicated_bytes += dedicated->offsets->size;
    if (dedicated->reservation)
        recount->drawing_dedicated_bytes += dedicated->offsets->size;
}

static void count_block(struct recount *recount, const struct allocation *allocation)
{
    const struct span *block =
        &(struct span){.start = allocation->block.start, .size = allocation->block.size};
    struct heap_count *heap = &recount->heaps[allocation->spec.heap];
    expect(recount,
           usage_of(allocation).active_bytes ==
               spec_active_bytes(&allocation->spec, recount->ledger->config.granule_bytes),
           "a block has the wrong size");
    if (allocation->dedicated) {
        count_dedicated(recount, allocation->dedicated);
    } else {
        struct arena *arena = pool_arena_at(pool_of(recount->ledger, allocation), block->start);
        expect(recount, block->start % allocation->spec.alignment == 0, "a block is misaligned");
        expect(recount, !overlaps(&arena->ready, block->start, block->size),
               "a block overlaps free memory");
        expect(recount, !overlaps(&arena->unbacked, block->start, block->size),
               "a block is not backed");
        heap->pooled_bytes += block->size;
    }
    expect(recount, !overlaps(&heap->blocks, allocation_offset(allocation), block->size),
           "two blocks overlap");
    if (recount->fault)
        return;
    struct span *copy = span_new(allocation_offset(allocation), block->size);
    expect(recount, copy != NULL, "there is no host memory for the check");
    if (copy)
        span_set_give(&heap->blocks, copy);
}

static void check_shared_owners(struct recount *recount, const struct allocation *allocation)
{
    const struct shared_owners *owners = allocation->shared_owners;
    uint64_t holds = 0, mappings = 0;
    const struct hold *hold;
    const struct mapping *mapping;
    LIST_FOREACH (hold, &owners->holds, in_owners) {
        expect(recount,
               hold->lease->account == owners->account && !hold->lease->ended &&
                   allocation_find(hold->lease, allocation->id) == allocation &&
                   family_has_hold(head_of(hold->lease), allocation->id),
               "a hold is not a live lease's of the same tenant");
        holds++;
    }
    LIST_FOREACH (mapping, &owners->mappings, in_owners)
        mappings++;
    expect(recount, holds == owners->hold_count && mappings == owners->mapping_count,
           "a shared allocation miscounts its holders");
    expect(recount,
           owners->is_orphaned == (!holds && !owners->name) && (!owners->is_orphaned || mappings),
           "an allocation is wrongly orphaned, or held by nothing");
    expect(recount, !owners->name || owners->is_sealed, "a name's allocation is not sealed");
    recount->mappings += mappings;
    if (owners->is_orphaned)
        recount->heaps[allocation->spec.heap].orphaned_bytes += allocation->block.size;
}

/* Returns what it adds to its tenant's used bytes. */
static uint64_t count_allocation(struct recount *recount, struct tenant_account *account,
                                 struct allocation *allocation)
{
    struct heap_count *heap = &recount->heaps[allocation->spec.heap];
    uint64_t bytes = usage_of(allocation).active_bytes;
    count_block(recount, allocation);
    expect(recount, allocation_account(allocation) == account,
           "an allocation is in another tenant's account");
    if (allocation->shared_owners)
        check_shared_owners(recount, allocation);
    else
        expect(recount, allocation_find(allocation->lease, allocation->id) == allocation,
               "an allocation has no lease");
    if (allocation->spec.is_wrapped) {
        recount->wrapped_bytes += allocation->spec.size_bytes;
        recount->wrapped_count++;
        return 0;
    }
    expect(recount,
           allocation_from(heap_of(recount->ledger, allocation), allocation_offset(allocation)) ==
               allocation,
           "an allocation is missing from the layout");
    if (!allocation_is_live(allocation)) {
        recount->unreclaimed++;
        return 0;
    }
    usage_change(&heap->live, LEDGER_ADD, usage_of(allocation));
    if (is_outer(allocation))
        heap->outer_active_bytes += bytes;
    if (allocation->reservation)
        recount->drawing_bytes += bytes;
    if (is_in_live_reservation(allocation))
        return 0;
    return bytes;
}

static uint64_t plain_bytes(struct lease *lease)
{
    uint64_t bytes = 0;
    struct allocation *allocation;
    RB_FOREACH (allocation, allocations_in_lease, &lease->allocations)
        bytes += usage_of(allocation).active_bytes;
    return bytes;
}

static uint64_t family_bytes(struct lease *head)
{
    uint64_t bytes = plain_bytes(head), last_id = 0;
    struct lease *child;
    struct hold *hold;
    LIST_FOREACH (child, &head->children, in_parent)
        bytes += plain_bytes(child);
    RB_FOREACH (hold, holds_in_family, &head->family_holds) {
        if (hold->allocation_id != last_id)
            bytes += usage_of(hold->allocation).active_bytes;
        last_id = hold->allocation_id;
    }
    return bytes;
}

static void check_lease(struct recount *recount, struct lease *lease)
{
    struct ledger *ledger = recount->ledger;
    struct usage usage[HEAP_COUNT] = {{0}};
    uint64_t drawing = 0, held = lease_usage(lease).active_bytes;
    if (!lease->parent)
        held = family_bytes(lease);
    expect(recount, !lease->ended && lease->deadline > ledger->now, "an ended lease is live");
    expect(recount,
           RB_FIND(leases_by_deadline, &ledger->deadlines, lease) == lease &&
               lease_find(ledger, ALL_TENANTS, lease->id) == lease,
           "a lease is missing from the device's lists");
    for (struct allocation *at = allocation_after_in(lease, 0); at;
         at = allocation_after_in(lease, at->id)) {
        usage_change(&usage[at->spec.heap], LEDGER_ADD, usage_of(at));
        if (at->reservation && !at->shared_owners)
            drawing += at->block.size;
    }
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        struct lease_heap_usage *own = &lease->heap_usages[i];
        expect(recount, memcmp(&usage[i], &own->usage, sizeof *usage) == 0,
               "a lease's totals differ from its allocations");
        expect(recount,
               (RB_FIND(heap_usages, &lease->account->rankings[i], own) == own) ==
                   (usage[i].active_bytes > 0),
               "the ranking of holders is wrong");
    }
    expect(recount, drawing == lease->drawing_bytes && held == lease->held_bytes,
           "a lease miscounts what it draws, or its children");
    expect(recount,
           !*lease->key || RB_FIND(leases_by_key, &lease->account->keyed_leases, lease) == lease,
           "a lease cannot be found by its key");
    expect(recount, !lease->limit_bytes || held <= lease->limit_bytes, "a lease is over its limit");
}

/* What an account's names add up to. */
struct name_totals {
    uint64_t unheld_bytes[HEAP_COUNT], evictable_bytes, unused_evictables;
};

static void check_unheld(struct recount *recount, struct name *name, struct name_totals *totals)
{
    uint64_t bytes[HEAP_COUNT] = {0};
    bool is_unheld = !name->writer && !name->hold_count;
    bool is_unused = is_unheld && name->is_evictable && !name->mapping_count;
    for (size_t i = 0; i < name->count; i++) {
        const struct allocation *allocation = name->allocations[i];
        bytes[allocation->spec.heap] += usage_of(allocation).active_bytes;
        if (is_unused && !is_in_live_reservation(allocation))
            totals->evictable_bytes += usage_of(allocation).active_bytes;
    }
    for (size_t heap = 0; heap < HEAP_COUNT; heap++) {
        struct name_heap_usage *usage = &name->heap_usages[heap];
        expect(recount,
               usage->bytes == bytes[heap] &&
                   (!usage->bytes || (RB_FIND(name_heap_usages, &name->account->unheld[heap],
                                              usage) == usage) == is_unheld),
               "the ranking of unheld names is wrong");
        if (is_unheld)
            totals->unheld_bytes[heap] += bytes[heap];
    }
    expect(recount,
           (RB_FIND(evictables, &recount->ledger->evictables, &name->evictable) ==
            &name->evictable) == is_unused,
           "a name is wrongly in line for eviction, or not");
    if (is_unused)
        totals->unused_evictables++;
}

static void check_name(struct recount *recount, struct name *name)
{
    uint64_t holds = 0, mappings = 0;
    for (size_t i = 0; i < name->count; i++) {
        expect(recount, name->allocations[i]->shared_owners->name == name,
               "a name has lost an allocation");
        holds += name->allocations[i]->shared_owners->hold_count;
        mappings += name->allocations[i]->shared_owners->mapping_count;
    }
    expect(recount, holds == name->hold_count && mappings == name->mapping_count,
           "a name miscounts its holders");
    expect(recount, name->is_lingering == (!name->writer && !name->is_kept && !holds),
           "a name lingers wrongly");
    expect(recount, !name->writer || !name->writer->ended, "a name's writer has ended");
    recount->names++;
}

static void check_account(struct recount *recount, struct tenant_account *account)
{
    uint64_t used = 0, leases = 0, wrapped_before = recount->wrapped_bytes;
    struct allocation *allocation;
    struct lease *lease;
    struct name *name;
    RB_FOREACH (allocation, allocations_by_id, &account->allocations)
        used += count_allocation(recount, account, allocation);
    RB_FOREACH (lease, leases_in_account, &account->leases) {
        check_lease(recount, lease);
        used += lease_reserve_bytes(lease);
        leases++;
    }
    struct name_totals totals = {0};
    RB_FOREACH (name, names_by_id, &account->names) {
        check_name(recount, name);
        check_unheld(recount, name, &totals);
    }
    expect(
        recount,
        memcmp(totals.unheld_bytes, account->unheld_bytes, sizeof totals.unheld_bytes) == 0 &&
            totals.unused_evictables == account->unused_evictables &&
            (recount->ledger->is_gain_stale || totals.evictable_bytes == account->evictable_bytes),
        "a tenant's totals differ from its names");
    expect(recount,
           used == account->used_bytes && leases == account->live_leases &&
               recount->wrapped_bytes - wrapped_before == account->wrapped_bytes,
           "a tenant's totals differ from what it has");
    recount->leases += leases;
}

/* Takes the pool's blocks off the count, and returns what it holds. */
static uint64_t check_pool(struct recount *recount, struct pool *pool)
{
    const char *fault = pool_check(pool);
    expect(recount, !fault, fault);
    recount->heaps[pool->heap].pooled_bytes -= pool->out_bytes - pool->unusable_bytes;
    return pool->reserved_bytes;
}

static void check_usage_reports(struct recount *recount)
{
    struct ledger *ledger = recount->ledger;
    uint64_t own_bytes = 0, credited = 0, reserved = 0, used = 0, overrun = 0;
    struct reservation *own;
    TAILQ_FOREACH (own, &ledger->measured, in_measured) {
        expect(recount,
               own->lease && own->is_external && own->report.lapses_at > ledger->now &&
                   own->credited_bytes <= own->report.own_bytes,
               "a report counts that should not");
        own_bytes += own->report.own_bytes;
        credited += own->credited_bytes;
        reserved += own->size_bytes;
        used += own->report.used_bytes;
        overrun += reservation_overrun_bytes(own);
    }
    expect(recount,
           own_bytes == ledger->measured_own_bytes && credited == ledger->credited_bytes &&
               reserved == ledger->activity.measured_reserve_bytes &&
               used == ledger->activity.measured_used_bytes &&
               overrun == ledger->activity.overrun_bytes,
           "what is measured differs from the reports");
}

/* Returns what their pools hold. */
static uint64_t check_reservations(struct recount *recount)
{
    check_usage_reports(recount);
    struct ledger *ledger = recount->ledger;
    uint64_t pooled = 0, active = 0, dedicated = 0, undrawn = 0, guessable = 0;
    uint64_t unbacked = 0;
    struct reservation *own;
    RB_FOREACH (own, reservations, &ledger->reservations) {
        uint64_t drawn = reservation_drawn_bytes(own), left = reservation_undrawn_bytes(own);
        expect(recount, own->active_bytes <= drawn && drawn <= own->size_bytes,
               "a reservation is overdrawn");
        expect(recount, own->lease || drawn || own->is_closing,
               "an ended reservation was forgotten");
        pooled += check_pool(recount, &own->pool);
        active += own->active_bytes;
        dedicated += own->dedicated_bytes;
        undrawn += left;
        unbacked += reservation_unbacked_bytes(own);
        guessable += min_u64(left, own->guess_limit_bytes);
    }
    expect(recount,
           active == recount->drawing_bytes && dedicated == recount->drawing_dedicated_bytes,
           "reservations miscount what draws on them");
    expect(recount,
           undrawn == ledger->undrawn_bytes && guessable == ledger->guessable_bytes &&
               unbacked == ledger->unbacked_bytes,
           "what is promised differs from the reservations");
    return pooled;
}

static void check_heap(struct recount *recount, enum heap_kind kind)
{
    struct heap *heap = &recount->ledger->heaps[kind];
    struct heap_count *count = &recount->heaps[kind];
    uint64_t outer = count->dedicated_bytes;
    if (kind == HEAP_DEVICE) {
        const char *fault = cache_check(recount->ledger);
        expect(recount, !fault, fault);
        count->pooled_bytes += recount->ledger->activity.cache_reserved_bytes;
        outer += check_reservations(recount);
    }
    uint64_t reserved = check_pool(recount, &heap->pool) + outer;
    expect(recount,
           memcmp(&count->live, &heap->usage, sizeof heap->usage) == 0 &&
               count->outer_active_bytes == heap->outer_active_bytes &&
               count->orphaned_bytes == heap->orphaned_bytes,
           "a heap's totals differ from its allocations");
    expect(recount, count->pooled_bytes == 0 && outer == heap->outer_reserved_bytes,
           "memory is out of the pools that nobody holds");
    /* A device that fails during its restore cannot fit itself to a lowered budget. */
    expect(recount,
           reserved <= recount->ledger->config.heap_bytes[kind] || recount->ledger->failure[0],
           "a heap is over its budget");
    expect(recount,
           count->live.active_bytes <= heap->peak_active_bytes &&
               reserved <= heap->peak_reserved_bytes,
           "a peak is below the present");
    span_set_clear(&count->blocks);
}

const char *ledger_check(struct ledger *ledger)
{
    struct recount recount = {.ledger = ledger};
    uint64_t retired = 0, dropped = 0, mappings = 0;
    const struct allocation *allocation;
    const struct dedicated *dedicated;
    const struct mapping *mapping;

    for (struct tenant_account *account = SLIST_FIRST(&ledger->accounts); account;
         account = SLIST_NEXT(account, in_ledger))
        check_account(&recount, account);
    STAILQ_FOREACH (allocation, &ledger->retired, in_retired) {
        count_block(&recount, allocation);
        retired++;
    }
    STAILQ_FOREACH (dedicated, &ledger->dropped, in_dropped) {
        count_dedicated(&recount, dedicated);
        dropped++;
    }
    LIST_FOREACH (mapping, &ledger->mappings, in_ledger)
        mappings++;
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++)
        check_heap(&recount, kind);

    expect(&recount,
           recount.unreclaimed == ledger->unreclaimed_count && retired == ledger->retired_count &&
               dropped == ledger->dropped_count && recount.leases == ledger->activity.live_leases &&
               recount.names == ledger->name_count && recount.mappings == mappings,
           "a list differs from its count");
    expect(&recount,
           recount.wrapped_bytes == ledger->activity.wrapped_bytes &&
               recount.wrapped_count == ledger->activity.wrapped_allocs,
           "wrapped memory is miscounted");
    return recount.fault;
}
