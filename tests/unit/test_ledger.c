/* The core on one thread, with plans carried out on a driver that only counts. */
#include "common/limits.h"
#include "server/core/ledger.h"
#include "tests/unit/unit.h"

static struct ledger ledger;
static struct tenant tenant = {.quota_bytes = NO_QUOTA};
static struct labels no_labels = {.references = 1};
static uint64_t driver_free_bytes, last_handle;
static uint64_t failure_odds; /* One step in this many fails; 0 for none. */

static void open_ledger(uint64_t total_bytes, uint64_t headroom_bytes)
{
    struct ledger_config config = {.device_bytes = total_bytes,
                                   .heap_bytes = {total_bytes},
                                   .headroom_bytes = headroom_bytes,
                                   .granule_bytes = 2 * MIB,
                                   .device_index = 1,
                                   .id_slot = 3,
                                   .random = next_random};
    assert_ok(ledger_init(&ledger, &config));
    driver_free_bytes = total_bytes;
    ledger_set_driver_free(&ledger, total_bytes);
    failure_odds = 0;
}

static void check(void)
{
    const char *fault = ledger_check(&ledger);
    if (fault)
        fail_msg("%s", fault);
    assert_int_equal(ledger.heaps[0].pool.reserved_bytes + driver_free_bytes,
                     ledger.config.heap_bytes[0]);
    assert_true(driver_free_bytes >= ledger.config.headroom_bytes);
}

static void close_ledger(void)
{
    check();
    ledger_destroy(&ledger);
    assert_int_equal(tenant.leases + tenant.allocations, 0);
}

static bool run_plan(struct plan *plan)
{
    bool succeeded = true;
    for (struct step *step = plan->steps; step < plan->steps + plan->count && succeeded; step++) {
        uint64_t size = (step->from ? step->from : step->to)->size;
        succeeded = !failure_odds || random_below(failure_odds);
        static const enum step_outcome failures[] = {STEP_NOT_RUN, STEP_STUCK, STEP_DROPPED};
        if (succeeded)
            step->outcome = STEP_DONE;
        else
            step->outcome = failures[random_below(step->to ? 3 : 2)];
        if (!step->from && step->outcome != STEP_NOT_RUN) {
            assert_true(driver_free_bytes >= size + ledger.config.headroom_bytes);
            driver_free_bytes -= size;
            step->handle = ++last_handle;
        }
        if (step->outcome == STEP_DROPPED || (step->outcome == STEP_DONE && !step->to))
            driver_free_bytes += size;
    }
    ledger_commit_plan(&ledger, plan);
    return succeeded;
}

static void reclaim_all(void)
{
    lease_reclaim(&ledger, UINT64_MAX);
    while (ledger.retired_count)
        allocation_finish_clear(&ledger, true);
}

static struct lease *acquire(uint64_t ttl)
{
    struct lease *lease = NULL;
    assert_ok(lease_acquire(
        &ledger, &(struct lease_terms){.tenant = &tenant, .ttl = ttl, .labels = &no_labels},
        &lease));
    assert_int_equal(lease->id % ID_SLOTS, 3);
    return lease;
}

/* NULL if it is refused. */
static struct allocation *allocate_aligned(struct lease *lease, uint64_t size, uint64_t alignment)
{
    struct alloc_batch batch;
    struct plan plan;
    uint64_t id = 0;
    assert_ok(alloc_batch_init(
        &batch, ALL_TENANTS, lease->id,
        &(struct allocation_spec){size, alignment, 0, HEAP_DEVICE, .label = "", ""}, 1));
    assert_ok(alloc_batch_place(&ledger, &batch));
    if (!batch.placed) {
        reclaim_all();
        assert_ok(alloc_batch_place(&ledger, &batch));
    }
    if (!batch.placed) {
        error_free(alloc_batch_plan(&ledger, &batch, &plan, &(struct dedicated *){NULL}));
        if (plan.count && run_plan(&plan)) {
            assert_ok(alloc_batch_place(&ledger, &batch));
            assert_int_equal(batch.placed, 1);
        }
    }
    if (batch.placed)
        assert_ok(alloc_batch_commit(&ledger, &batch, &id));
    alloc_batch_destroy(&batch);
    return allocation_find(lease, id);
}

static struct allocation *allocate(struct lease *lease, uint64_t size)
{
    return allocate_aligned(lease, size, BLOCK_UNIT_BYTES);
}

static void free_block(const struct allocation *block)
{
    allocation_let_go(&ledger, block->lease, block->id);
}

static struct counters counters(void)
{
    struct counters result;
    ledger_read_counters(&ledger, &result);
    return result;
}

static size_t trim(uint64_t idle_since)
{
    struct plan plan;
    assert_ok(plan_trim(&ledger.heaps[0].pool, idle_since, SIZE_MAX, &plan));
    size_t count = plan.count;
    run_plan(&plan);
    return count;
}

static void check_the_largest_block(struct lease *lease)
{
    uint64_t largest = counters().largest_block_bytes;
    bool tries_more = random_below(2);
    uint64_t size = largest;
    if (tries_more)
        size += 32 * MIB;
    else if (random_below(2) == 0)
        size = random_below(largest + 1);
    struct allocation *block = size ? allocate(lease, size) : NULL;
    assert_int_equal(block != NULL, size && !tries_more);
    if (block)
        free_block(block);
}

static void churn(uint64_t odds)
{
    struct allocation *live[150] = {0};
    uint64_t requested = 0;
    open_ledger(1001 * MIB + 12345, 37 * MIB);
    failure_odds = odds;
    struct lease *lease = acquire(HOUR);
    for (int step = 0; step < 1500; step++) {
        struct allocation **slot = &live[random_below(COUNT_OF(live))];
        if (*slot) {
            requested -= (*slot)->spec.size_bytes;
            dirty_mark(&(*slot)->dirty, (struct interval){0, random_below(2)});
            free_block(*slot);
            *slot = NULL;
        } else {
            uint64_t size = 1 + random_below(UINT64_C(1) << (17 + random_below(12)));
            uint64_t alignment = BLOCK_UNIT_BYTES << (random_below(4) ? 0 : random_below(14));
            *slot = allocate_aligned(lease, size, alignment);
            if (*slot)
                requested += size;
        }
        if (random_below(100) == 0)
            trim(UINT64_MAX);
        if (!odds && random_below(5) == 0)
            check_the_largest_block(lease);
        assert_int_equal(counters().requested_bytes, requested);
        check();
    }
    lease_end(&ledger, lease);
    reclaim_all();
    failure_odds = 0;
    trim(UINT64_MAX);
    assert_int_equal(counters().reserved_bytes, ledger.heaps[0].pool.unusable_bytes);
    assert_int_equal(counters().num_allocs, counters().num_frees);
    close_ledger();
}

TEST(the_ledger_balances_and_the_largest_block_is_a_promise)
{
    for (uint64_t run = 1; run <= 12; run++) {
        seed = run;
        churn(0);
    }
}

TEST(the_ledger_balances_when_the_driver_fails)
{
    for (uint64_t run = 1; run <= 12; run++) {
        seed = run;
        churn(40);
    }
}

TEST(the_checker_finds_a_wrong_count)
{
    open_ledger(GIB, 0);
    struct allocation *block = allocate(acquire(HOUR), 3 * MIB);
    require(block);
    uint64_t *figures[] = {&ledger.heaps[0].usage.active_bytes,
                           &ledger.heaps[0].pool.reserved_bytes,
                           &ledger.heaps[0].pool.out_bytes,
                           &block->lease->heap_usages[0].usage.requested_bytes,
                           &block->block.start,
                           &ledger.retired_count};
    for (size_t i = 0; i < COUNT_OF(figures); i++) {
        *figures[i] += 256;
        assert_non_null(ledger_check(&ledger));
        *figures[i] -= 256;
    }
    close_ledger();
}

TEST(an_expired_lease_stays_ended_and_frees_all)
{
    open_ledger(GIB, 0);
    struct lease *lease = acquire(2 * SECOND);
    uint64_t id = lease->id;
    for (int i = 0; i < 1000; i++)
        require(allocate(lease, 1000));
    ledger_advance(&ledger, SECOND, 0);
    lease_renew(&ledger, lease);
    ledger_advance(&ledger, 3 * SECOND - 1, 0);
    assert_non_null(lease_find(&ledger, ALL_TENANTS, id));
    ledger_advance(&ledger, 3 * SECOND, 0);
    ledger_advance(&ledger, SECOND, 0);
    assert_fails(lease_require(&ledger, ALL_TENANTS, id, &lease), LEASE_LOST, "expired");

    assert_int_equal(counters().num_frees, 1000);
    assert_int_equal(counters().active_bytes, 0);
    lease_reclaim(&ledger, 600);
    assert_int_equal(ledger.unreclaimed_count, 400);
    close_ledger();
}

TEST(a_batch_does_not_commit_to_a_lease_that_ended_meanwhile)
{
    struct alloc_batch batch;
    struct plan plan;
    uint64_t id;
    open_ledger(GIB, 0);
    assert_ok(alloc_batch_init(&batch, ALL_TENANTS, acquire(SECOND)->id,
                               &(struct allocation_spec){MIB, 256, 0, HEAP_DEVICE, .label = "", ""},
                               1));
    assert_ok(alloc_batch_plan(&ledger, &batch, &plan, &(struct dedicated *){NULL}));
    run_plan(&plan);
    assert_ok(alloc_batch_place(&ledger, &batch));
    ledger_advance(&ledger, SECOND, 0);
    assert_fails(alloc_batch_commit(&ledger, &batch, &id), LEASE_LOST, "no lease");
    alloc_batch_abort(&ledger, &batch);
    alloc_batch_destroy(&batch);
    assert_int_equal(counters().num_allocs, 0);
    close_ledger();
}

TEST(dirty_or_pinned_memory_serves_no_hit)
{
    open_ledger(8 * MIB, 0);
    struct lease *lease = acquire(HOUR);
    for (uint16_t pins = 0; pins < 2; pins++) {
        struct allocation *block = allocate(lease, 8 * MIB);
        struct span *span;
        require(block);
        block->pins = pins;
        dirty_mark(&block->dirty, (struct interval){0, 1 - pins});
        free_block(block);
        assert_ok(pool_take(&ledger.heaps[0].pool, 256, 256, true, &span));
        assert_null(span);
        assert_int_equal(trim(UINT64_MAX), 0);
    }
    STAILQ_FIRST(&ledger.retired)->pins = 0;
    allocation_finish_clear(&ledger, false);
    assert_null(allocate(lease, 256));
    assert_int_equal(counters().available_bytes, 0);
    close_ledger();
}

TEST(the_limits_count_other_devices_too)
{
    struct alloc_batch batch;
    struct lease *refused = NULL;
    uint64_t id;
    open_ledger(GIB, 0);
    tenant.leases = MAX_LEASES - 1;
    tenant.allocations = MAX_ALLOCATIONS - 1;
    struct lease *lease = acquire(HOUR);
    require(allocate(lease, 1));
    assert_fails(
        lease_acquire(&ledger, &(struct lease_terms){.tenant = &tenant, .ttl = HOUR}, &refused),
        LIMIT_EXCEEDED, "100000 leases");
    assert_ok(alloc_batch_init(&batch, ALL_TENANTS, lease->id,
                               &(struct allocation_spec){1, 256, 0, HEAP_DEVICE, .label = "", ""},
                               1));
    assert_ok(alloc_batch_place(&ledger, &batch));
    assert_fails(alloc_batch_commit(&ledger, &batch, &id), LIMIT_EXCEEDED, "limit of 2000000");
    alloc_batch_abort(&ledger, &batch);
    alloc_batch_destroy(&batch);
    assert_int_equal(ledger.event_count, 2);
    assert_int_equal(counters().num_allocs, 1);
    tenant.leases -= MAX_LEASES - 1;
    tenant.allocations -= MAX_ALLOCATIONS - 1;
    close_ledger();
}

TEST(only_idle_cache_is_trimmed)
{
    open_ledger(GIB, 0);
    struct lease *lease = acquire(HOUR);
    struct allocation *early = allocate(lease, 16 * MIB), *late = allocate(lease, 32 * MIB);
    ledger_advance(&ledger, 10 * SECOND, 0);
    free_block(early);
    ledger_advance(&ledger, 20 * SECOND, 0);
    free_block(late);
    assert_int_equal(trim(9 * SECOND), 0);
    trim(15 * SECOND);
    assert_int_equal(counters().reserved_bytes, 32 * MIB);
    close_ledger();
}

TEST(a_roomy_pool_moves_extents_before_it_outgrows_its_peak)
{
    open_ledger(64 * GIB, 0);
    struct lease *lease = acquire(HOUR);
    for (uint64_t size = 256 * MIB; size < GIB; size += 64 * MIB) {
        struct allocation *block = allocate(lease, size);
        require(block && allocate(lease, 2 * MIB));
        free_block(block);
    }
    assert_true(counters().peak_reserved_bytes <= counters().peak_active_bytes / 4 * 5);
    close_ledger();
}

static struct lease *acquire_limited(uint64_t limit_bytes, const struct lease *parent)
{
    struct lease *lease = NULL;
    assert_ok(lease_acquire(&ledger,
                            &(struct lease_terms){.tenant = &tenant,
                                                  .ttl = HOUR,
                                                  .labels = &no_labels,
                                                  .limit_bytes = limit_bytes,
                                                  .parent_id = parent ? parent->id : 0},
                            &lease));
    return lease;
}

/* Seals a new block under the name "weights", which lingers for a minute. */
static void publish(struct lease *writer, uint64_t size)
{
    struct allocation *block = allocate(writer, size);
    require(block);
    assert_ok(name_open(&ledger, writer, "weights", true, &(struct name *){NULL}));
    assert_ok(name_seal(&ledger, writer, "weights",
                        &(struct name_contents){&block->id, 1, .linger = MINUTE}));
}

TEST(a_block_that_siblings_share_counts_once_against_their_parent)
{
    open_ledger(GIB, 0);
    struct lease *parent = acquire_limited(10 * MIB, NULL);
    struct lease *writer = acquire_limited(0, parent), *reader = acquire_limited(0, parent);
    publish(writer, 8 * MIB);
    assert_ok(name_open(&ledger, reader, "weights", false, &(struct name *){NULL}));
    assert_int_equal(parent->held_bytes, 8 * MIB);
    lease_end(&ledger, writer);
    assert_int_equal(parent->held_bytes, 8 * MIB);
    lease_end(&ledger, reader);
    assert_int_equal(parent->held_bytes, 0);
    close_ledger();
}

TEST(a_refused_hold_does_not_prolong_a_name)
{
    open_ledger(GIB, 0);
    struct lease *writer = acquire(HOUR), *small = acquire_limited(10 * MIB, NULL);
    publish(writer, 8 * MIB);
    lease_end(&ledger, writer);
    struct name *name = name_find(small->account, "weights");
    require(name);
    struct allocation *wanted[] = {name->allocations[0], allocate(acquire(HOUR), 8 * MIB)};
    ledger_advance(&ledger, MINUTE - 1, 0);
    assert_fails(lease_hold(&ledger, small, wanted, 2), QUOTA_EXCEEDED, "limit of lease");
    ledger_advance(&ledger, MINUTE, 0);
    assert_null(name_find(small->account, "weights"));
    close_ledger();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_ledger_balances_and_the_largest_block_is_a_promise),
        cmocka_unit_test(the_ledger_balances_when_the_driver_fails),
        cmocka_unit_test(the_checker_finds_a_wrong_count),
        cmocka_unit_test(an_expired_lease_stays_ended_and_frees_all),
        cmocka_unit_test(a_batch_does_not_commit_to_a_lease_that_ended_meanwhile),
        cmocka_unit_test(dirty_or_pinned_memory_serves_no_hit),
        cmocka_unit_test(the_limits_count_other_devices_too),
        cmocka_unit_test(only_idle_cache_is_trimmed),
        cmocka_unit_test(a_roomy_pool_moves_extents_before_it_outgrows_its_peak),
        cmocka_unit_test(a_block_that_siblings_share_counts_once_against_their_parent),
        cmocka_unit_test(a_refused_hold_does_not_prolong_a_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
