#include "server/core/dry_run.h"

#include <stdlib.h>

#include "server/core/eviction_gain.h"
#include "server/core/internal.h"

struct dry_run {
    struct ledger ledger;
    struct tenant tenant;
    struct tenant_account *account;
    struct lease *lease; /* It has this and a batch, or else terms. */
    struct alloc_batch batch;
    struct lease_terms terms;
};

static void dry_run_free(struct dry_run *dry_run)
{
    alloc_batch_abort(&dry_run->ledger, &dry_run->batch);
    alloc_batch_destroy(&dry_run->batch);
    ledger_destroy(&dry_run->ledger);
    free(dry_run);
}

static uint64_t any_id(void)
{
    static _Atomic uint64_t count;
    return count++;
}

static gpupool_error *copy_lease(struct dry_run *dry_run, struct reservation *reservation)
{
    struct lease_terms terms = {.tenant = &dry_run->tenant, .ttl = MAX_TTL};
    if (reservation) {
        terms.reserve_bytes = reservation->size_bytes;
        terms.is_external = reservation->is_external;
    }
    TRY(lease_acquire(&dry_run->ledger, &terms, &dry_run->lease));
    struct reservation *copy = dry_run->lease->reservation;
    if (!reservation)
        return NULL;
    copy->guest_id = reservation->guest_id;
    copy->dedicated_bytes = reservation->dedicated_bytes;
    copy->active_bytes = reservation->active_bytes;
    copy->undrawn_bytes = reservation->undrawn_bytes;
    copy->unbacked_bytes = reservation->unbacked_bytes;
    copy->guessable_bytes = reservation->guessable_bytes;
    copy->credited_bytes = reservation->credited_bytes;
    copy->guess_limit_bytes = reservation->guess_limit_bytes;
    copy->was_measured = reservation->was_measured;
    return pool_copy(&copy->pool, &reservation->pool);
}

static gpupool_error *copy_batch(struct dry_run *dry_run, const struct alloc_batch *batch)
{
    struct allocation_spec *specs = calloc(batch->count, sizeof *specs);
    if (!specs)
        return error_no_memory();
    for (size_t i = 0; i < batch->count; i++)
        specs[i] = batch->items[i]->spec;
    gpupool_error *error =
        alloc_batch_init(&dry_run->batch, ALL_TENANTS, dry_run->lease->id, specs, batch->count);
    free(specs);
    dry_run->batch.small_extents_left = batch->small_extents_left;
    return error;
}

static gpupool_error *copy_totals(struct dry_run *dry_run, struct ledger *ledger,
                                  const struct tenant_account *account)
{
    struct ledger *copy = &dry_run->ledger;
    dry_run->tenant.quota_bytes = account->tenant->quota_bytes;
    dry_run->tenant.leases = account->tenant->leases;
    dry_run->tenant.allocations = account->tenant->allocations;
    dry_run->tenant.holds = account->tenant->holds;
    dry_run->tenant.dedicated_count = account->tenant->dedicated_count;
    dry_run->account->used_bytes = account->used_bytes;
    dry_run->account->wrapped_bytes = account->wrapped_bytes;
    copy->undrawn_bytes = ledger->undrawn_bytes;
    copy->unbacked_bytes = ledger->unbacked_bytes;
    copy->guessable_bytes = ledger->guessable_bytes;
    copy->measured_own_bytes = ledger->measured_own_bytes;
    copy->free_and_reserved_bytes = ledger->free_and_reserved_bytes;
    copy->external_baseline_bytes = ledger->external_baseline_bytes;
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        copy->heaps[i].usage = ledger->heaps[i].usage;
        copy->heaps[i].outer_reserved_bytes = ledger->heaps[i].outer_reserved_bytes;
        copy->heaps[i].outer_active_bytes = ledger->heaps[i].outer_active_bytes;
        TRY(pool_copy(&copy->heaps[i].pool, &ledger->heaps[i].pool));
    }
    return NULL;
}

/* Gives the allocation's block back to the copy of its pool. */
static gpupool_error *free_block(struct pool *copy, struct ledger *ledger,
                                 const struct allocation *allocation)
{
    uint64_t start = allocation->block.start, size = allocation->block.size;
    TRY(pool_copy_neighbours(copy, pool_of(ledger, allocation),
                             (struct interval){start, start + size}));
    struct span *block = span_new(start, size);
    if (!block)
        return error_no_memory();
    pool_give(copy, block, 0);
    return NULL;
}

/* Evicts it from the copy, but for the extents that an ended reservation's pool would give back. */
static gpupool_error *take_out(struct dry_run *dry_run, struct ledger *ledger,
                               const struct choice *choice, const struct allocation *allocation)
{
    bool draws = is_in_live_reservation(allocation);
    if (allocation->spec.is_wrapped || (draws && allocation->reservation != choice->reservation))
        return NULL;
    struct heap *heap = heap_of(&dry_run->ledger, allocation);
    uint64_t bytes = allocation->block.size;
    usage_change(&heap->usage, LEDGER_REMOVE, usage_of(allocation));
    if (is_outer(allocation))
        SUBTRACT(heap->outer_active_bytes, bytes);
    if (allocation->dedicated)
        SUBTRACT(heap->outer_reserved_bytes, bytes);
    if (draws) {
        struct reservation *own = dry_run->lease->reservation;
        SUBTRACT(own->active_bytes, bytes);
        if (allocation->dedicated)
            SUBTRACT(own->dedicated_bytes, bytes);
        else
            TRY(free_block(&own->pool, ledger, allocation));
        reservation_review(&dry_run->ledger, own);
        return NULL;
    }
    /* A reservation is charged for a stranded block's extents, which may stay. */
    bool stays_charged = !dry_run->lease && allocation->reservation && !allocation->dedicated;
    if (allocation_account(allocation) == choice->account && !stays_charged)
        SUBTRACT(dry_run->account->used_bytes, bytes);
    if (is_outer(allocation))
        return NULL;
    return free_block(&heap->pool, ledger, allocation);
}

/* They give way before any name does. */
static gpupool_error *take_out_pages(struct dry_run *dry_run, struct ledger *ledger)
{
    struct tenant_cache *own;
    LIST_FOREACH (own, &ledger->cache.tenants, in_cache)
        for (struct cache_page *page = page_after(own, NULL); page; page = page_after(own, page))
            TRY(free_block(&dry_run->ledger.heaps[HEAP_DEVICE].pool, ledger, page->block));
    return NULL;
}

static gpupool_error *take_out_all(struct dry_run *dry_run, struct ledger *ledger,
                                   const struct choice *choice)
{
    for (struct evictable *at = choice_next(ledger, choice, NULL); at;
         at = choice_next(ledger, choice, at))
        for (size_t i = 0; i < at->count; i++)
            TRY(take_out(dry_run, ledger, choice, at->allocations[i]));
    struct eviction_gain gain;
    if (!eviction_gain_init(ledger, choice, &gain))
        return error_no_memory();
    uint64_t returned_bytes = eviction_gain_stranded_bytes(&gain, NULL);
    SUBTRACT(dry_run->ledger.heaps[HEAP_DEVICE].outer_reserved_bytes, returned_bytes);
    if (!dry_run->lease) {
        uint64_t own_returned_bytes = eviction_gain_stranded_bytes(&gain, choice->account);
        dry_run->account->used_bytes += reservation_stranded_bytes(ledger, choice->account);
        SUBTRACT(dry_run->account->used_bytes, own_returned_bytes);
    }
    eviction_gain_destroy(&gain);
    return NULL;
}

static int compare_sizes(const void *left, const void *right)
{
    return compare_u64(*(const uint64_t *)left, *(const uint64_t *)right);
}

static gpupool_error *copy_candidates(struct dry_run *dry_run, struct ledger *ledger,
                                      struct reservation *reservation)
{
    const struct alloc_batch *batch = &dry_run->batch;
    INVARIANT(batch->count <= MAX_BATCH_ITEMS);
    uint64_t sizes[2 * MAX_BATCH_ITEMS];
    size_t count = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const struct allocation_spec *spec = &batch->items[i]->spec;
        uint64_t bytes = spec_active_bytes(spec, ledger->config.granule_bytes);
        sizes[count++] = bytes;
        sizes[count++] = add_ceiling(bytes, spec->alignment - 1);
    }
    qsort(sizes, count, sizeof *sizes, compare_sizes);
    for (size_t i = 0; i < HEAP_COUNT; i++)
        TRY(pool_copy_candidates(&dry_run->ledger.heaps[i].pool, &ledger->heaps[i].pool, sizes,
                                 count));
    if (reservation)
        TRY(pool_copy_candidates(&dry_run->lease->reservation->pool, &reservation->pool, sizes,
                                 count));
    return NULL;
}

static gpupool_error *prepare(struct dry_run *dry_run, struct ledger *ledger, struct demand demand,
                              const struct choice *choice)
{
    struct ledger_config config = ledger->config;
    config.random = any_id;
    TRY(ledger_init(&dry_run->ledger, &config));
    TRY(ledger_require_working(ledger));
    TRY(account_require(&dry_run->ledger, &dry_run->tenant, &dry_run->account));
    struct lease *lease = NULL;
    if (demand.batch) {
        TRY(lease_require(ledger, demand.batch->scope, demand.batch->lease_id, &lease));
        TRY(lease_check_limit(ledger, lease, alloc_batch_bytes(ledger, demand.batch, HEAP_COUNT)));
        TRY(copy_lease(dry_run, lease->reservation));
        TRY(copy_batch(dry_run, demand.batch));
    } else {
        dry_run->terms = (struct lease_terms){.tenant = &dry_run->tenant,
                                              .ttl = MAX_TTL,
                                              .reserve_bytes = demand.terms->reserve_bytes};
    }
    TRY(copy_totals(dry_run, ledger, choice->account));
    TRY(take_out_pages(dry_run, ledger));
    TRY(take_out_all(dry_run, ledger, choice));
    if (lease)
        TRY(copy_candidates(dry_run, ledger, lease->reservation));
    return NULL;
}

gpupool_error *dry_run_new(struct ledger *ledger, struct demand demand, const struct choice *choice,
                           struct dry_run **out)
{
    struct dry_run *dry_run = calloc(1, sizeof *dry_run);
    if (!dry_run)
        return error_no_memory();
    gpupool_error *error = prepare(dry_run, ledger, demand, choice);
    if (error)
        dry_run_free(dry_run);
    else
        *out = dry_run;
    return error;
}

static gpupool_error *place_and_commit(struct ledger *ledger, struct alloc_batch *batch)
{
    for (;;) {
        struct plan plan;
        struct dedicated *dedicated;
        TRY(alloc_batch_place(ledger, batch));
        if (batch->placed == batch->count)
            break;
        TRY(alloc_batch_plan(ledger, batch, &plan, &dedicated));
        if (plan.count && ledger->config.saves_small_extents[plan.pool->heap])
            SUBTRACT(batch->small_extents_left, plan_count_new_small_extents(&plan));
        for (size_t i = 0; i < plan.count; i++)
            plan.steps[i].outcome = STEP_DONE;
        if (plan.count)
            ledger_commit_plan(ledger, &plan);
        if (dedicated)
            alloc_batch_take_dedicated(ledger, batch, dedicated);
    }
    uint64_t ids[MAX_BATCH_ITEMS];
    return alloc_batch_commit(ledger, batch, ids);
}

/* Managed memory lies on the device too, so the device heap's can help, unless the managed
 * heap has used up its budget. */
static unsigned memory_lacked(const struct ledger *ledger, const struct alloc_batch *batch)
{
    enum heap_kind kind = batch->short_heap;
    bool is_in_budget =
        range_fits(ledger->heaps[kind].usage.active_bytes, alloc_batch_bytes(ledger, batch, kind),
                   ledger->config.heap_bytes[kind]);
    if (kind == HEAP_MANAGED && is_in_budget)
        return lack_of_memory(kind) | lack_of_memory(HEAP_DEVICE);
    return lack_of_memory(kind);
}

static gpupool_error *try_batch(struct ledger *ledger, struct alloc_batch *batch,
                                unsigned *out_lacks)
{
    gpupool_error *error = place_and_commit(ledger, batch);
    *out_lacks = 0;
    if (error_is(error, STATUS_QUOTA_EXCEEDED))
        *out_lacks = LACK_OF_QUOTA;
    else if (error_is(error, STATUS_OUT_OF_MEMORY))
        *out_lacks = memory_lacked(ledger, batch);
    else
        return error;
    error_free(error);
    return NULL;
}

static gpupool_error *try_reservation(struct ledger *ledger, const struct lease_terms *terms,
                                      unsigned *out_lacks)
{
    struct lease *lease = NULL;
    TRY(reservation_find_lacks(ledger, terms, out_lacks));
    if (*out_lacks)
        return NULL;
    return lease_acquire(ledger, terms, &lease);
}

gpupool_error *dry_run_execute(struct dry_run *dry_run, unsigned *out_lacks)
{
    gpupool_error *error;
    if (dry_run->lease)
        error = try_batch(&dry_run->ledger, &dry_run->batch, out_lacks);
    else
        error = try_reservation(&dry_run->ledger, &dry_run->terms, out_lacks);
    dry_run_free(dry_run);
    return error;
}
