/* One run, from opening the device to finding that nothing is left. */
#include "tests/sim/cache.h"
#include "tests/sim/driver.h"
#include "tests/sim/process.h"
#include "tests/sim/restarts.h"
#include "tests/sim/vault.h"

/* The script's crash comes in its second round, before anything is freed in that. */
enum { SCRIPT_ROUNDS = 3, SCRIPT_CRASH_STEP = 63, MOST_STEPS_TO_REST = 100000 };

struct world world;

/* In an order in which each finds something to work on. */
static const struct {
    void (*run)(void);
    uint64_t weight;
} steps[] = {
    {step_acquire, 5},
    {step_reserve, 5},
    {step_acquire_child, 4},
    {step_allocate, 40},
    {step_allocate_mappable, 10},
    {step_use_reservation, 12},
    {step_wrap, 3},
    {step_repeat, 3},
    {step_write, 8},
    {step_fill, 6},
    {step_copy, 5},
    {step_read, 3},
    {step_put, 12},
    {step_get, 10},
    {step_find_keys, 2},
    {step_hold, 8},
    {step_map, 5},
    {step_store, 2},
    {step_create_name, 5},
    {step_seal_name, 6},
    {step_open_name, 5},
    {step_publish, 10},
    {step_press, 4},
    {step_renew, 6},
    {step_time, 12},
    {step_free, 36},
    {step_resume_stream, 6},
    {step_delete_keys, 2},
    {step_put_alone, 2},
    {step_other_processes, 6},
    {step_set_quota, 1},
    {step_settle_cache, 1},
    {step_clear_namespace, 1},
    {step_release, 2},
    {step_unmap, 4},
    {step_revoke, 1},
    {step_delete_name, 4},
    {step_trim, 1},
    {step_reset_peaks, 1},
    {step_client_death, 1},
    {step_crowd, 1},
    {step_probe, 4},
};

/* False if all wait. */
static bool step_thread(void)
{
    size_t first = one_in(2) ? DEVICE_THREAD : below(THREAD_COUNT);
    for (size_t i = first; i < first + THREAD_COUNT; i++) {
        if (thread_can_run(i % THREAD_COUNT)) {
            thread_run(i % THREAD_COUNT);
            check_step();
            return true;
        }
    }
    return false;
}

void run_threads_out(void)
{
    for (uint64_t count = 0; step_thread(); count++)
        EXPECT(count < MOST_STEPS_TO_REST);
    EXPECT(device_is_between_jobs() && calls_open_count() == 0);
}

static void begin(uint64_t seed, bool is_scripted)
{
    chance_seed(seed);
    world = (struct world){.is_scripted = is_scripted};
    world.has_vault = is_scripted || seed % 5 != 0;
    world.is_host = blunders(5);
    world.heap_bytes[HEAP_DEVICE] =
        is_scripted ? 128 * MIB : (32 * MIB << below(6)) + below(8 * MIB);
    world.device_bytes = world.heap_bytes[HEAP_DEVICE];
    if (!is_scripted && seed % 4 == 3)
        world.device_bytes += below(world.device_bytes);
    for (enum heap_kind heap = HEAP_DEVICE + 1; heap < HEAP_COUNT; heap++)
        world.heap_bytes[heap] = world.is_host || blunders(5) ? 0 : 8 * MIB + below(48 * MIB);
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        world.can_map[heap] =
            heap == HEAP_DEVICE || (heap == HEAP_PINNED && world.heap_bytes[heap]);
    world.can_keep_pinned = world.heap_bytes[HEAP_PINNED] && !blunders(4);
    world.headroom_bytes = one_in(2) ? below(8 * MIB) : 0;
    world.slack_bytes = one_in(2) ? GRANULE : 0;
    world.has_other_processes = one_in(3);
    world.has_floods = blunders(3);
    world.most_blocks = one_in(4) ? 160 : 48;
    world.idle_trim = one_in(2) ? 2 * SECOND : HOUR;
    world.cache_bytes = pick_cache_bytes();
    world.has_small_index = blunders(8);
    threads_reset();
    model_reset();
    cache_model_reset();
    calls_reset();
    tally_begin_step();
}

static bool open_device(uint64_t loss_odds)
{
    driver_reset(below(4 * MIB), loss_odds);
    if (!start_first_daemon())
        return false;
    check_step();
    return true;
}

/* Every client dies. All memory must come back with no help but the deletion of the names and
 * the clearing of the cache. */
static void let_everything_end(void)
{
    pass_time(world.is_scripted ? HOUR + SECOND : MINUTE);
    check_step();
    for (size_t i = 0; i < (size_t)TENANTS * NAMES; i++) {
        delete_name(i / NAMES, i % NAMES);
        check_step();
    }
    for (size_t first = 0; first < CACHE_SLOTS; first += KEYS)
        clear_namespace(first);
    check_step();
    EXPECT_EQUAL(model.block_count, 0);
    run_threads_out();
    pass_time(MINUTE);
    run_threads_out();
    pass_time(MINUTE);
    if (world.idle_trim > MINUTE)
        step_trim();
    run_threads_out();
    for (enum heap_kind heap = 0;
         heap < HEAP_COUNT && !driver.has_unusable_memory && !driver.is_lost; heap++)
        EXPECT_EQUAL(driver.held_bytes[heap], 0);
    if (world.has_vault && !driver.has_unusable_memory && !model.has_failed)
        expect_journal_empty();
    EXPECT(model.has_failed || !driver.is_lost);
}

static void end(void)
{
    if (world.device) {
        run_threads_out();
        streams_abandon();
        close_mappings(0);
        check_step();
        faults_stop();
        run_threads_out();
        if (!world.is_scripted && !driver.is_lost && one_in(4))
            expect_hang_noticed();
        if (!world.is_scripted)
            expect_timely_expiry();
        if (one_in(2))
            let_everything_end();
        device_close(world.device);
        world.device = NULL;
    }
    model_advance();
    expect_nothing_left();
    process_end();
    vault_clear();
    expect_no_memory();
}

/* Rare moments get more than their share. */
static bool should_crash(uint64_t odds)
{
    if (!world.has_vault)
        return false;
    if (world.device->ledger.unreclaimed_count)
        return one_in(2);
    if (calls_have_evicted())
        return one_in(12);
    if (driver.is_in_plan)
        return one_in(odds / 8);
    return one_in(model.has_failed ? 200 : odds);
}

static void step_client(const uint64_t *weights, uint64_t total)
{
    size_t i = 0;
    for (uint64_t at = below(total); at >= weights[i]; i++)
        at -= weights[i];
    size_t live_leases = 0;
    EACH_LEASE (lease)
        if (lease->is_live && !lease->is_abandoned)
            live_leases++;
    if (live_leases < 2 && !model.has_failed && one_in(3))
        step_acquire();
    else
        steps[i].run();
    check_step();
}

void run_seed(uint64_t seed, uint64_t step_count)
{
    memset(faults, 0, sizeof faults);
    begin(seed, false);
    /* Each seed leans on other steps, leaves some out, and has threads that are quicker or slower.
     */
    uint64_t weights[COUNT_OF(steps)], total = 0, pace = 1 + below(4);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        weights[i] = one_in(8) ? 0 : steps[i].weight << below(3);
        total += weights[i];
    }
    bool loses_device = one_in(world.is_host ? 3 : 8);
    uint64_t crash_odds = UINT64_C(50) << below(5);
    open_device(0);
    faults[FAULT_MALLOC].odds = one_in(4) ? 20 + below(200) : 0;
    faults[FAULT_DRIVER].odds = one_in(4) ? UINT64_C(10) << below(5) : 0;

    for (uint64_t stalled = 0; world.steps < step_count; stalled = subtract_floor(stalled, 1)) {
        /* Late, since little happens afterwards. */
        if (loses_device && world.steps > step_count - step_count / 8) {
            driver.loss_odds = 1;
            faults[FAULT_DRIVER].odds = 20;
        }
        if (one_in(300))
            stalled = below(60);
        if (should_crash(crash_odds))
            step_crash();
        else if (stalled || one_in(pace + 1) || !step_thread())
            step_client(weights, total);
    }
    end();
}

void run_script(uint64_t seed, bool is_fatal)
{
    begin(seed, true);
    if (open_device(is_fatal)) {
        for (size_t i = 0; i < SCRIPT_ROUNDS * COUNT_OF(steps); i++) {
            steps[i % COUNT_OF(steps)].run();
            check_step();
            if (i == SCRIPT_CRASH_STEP)
                step_crash();
            run_threads_out();
        }
    }
    end();
}
