#include "tests/sim/restarts.h"

#include "server/trust/guest_list.h"
#include "tests/sim/clients.h"
#include "tests/sim/driver.h"
#include "tests/sim/process.h"
#include "tests/sim/survivors.h"
#include "tests/sim/vault.h"

/* The last daemon meets no fault and no crash, and has budgets that are known to do. */
enum { MOST_TRIES = 6 };
/* No worker is alive during a start. */
enum { MAIN_THREAD = DEVICE_THREAD + 1 };

/* One daemon, until it serves. */
struct start {
    struct saved *saved;
    struct device *device;
    gpupool_error *error;
    bool has_opened;
    bool must_finish; /* The model could not tell what a crash would leave from here. */
};

uint64_t pick_cache_bytes(void)
{
    if (blunders(6))
        return 0;
    return blunders(3) ? below(96 * MIB) : UINT64_MAX;
}

static struct device_config configure(void)
{
    static struct guest_list guests;
    guest_list_init(&guests);
    struct device_config config = {.index = 1,
                                   .tokens = &guests.store,
                                   .id_slot = 1,
                                   .headroom_bytes = world.headroom_bytes,
                                   .cache_bytes = world.cache_bytes,
                                   .cache_index_bytes = world.has_small_index ? 4 * KIB : GIB,
                                   .idle_trim = world.idle_trim,
                                   .instance_id = 1};
    memcpy(config.heap_bytes, world.heap_bytes, sizeof config.heap_bytes);
    driver_open();
    if (world.has_vault) {
        config.deposits = vault_meet_daemon();
        EXPECT(!driver.backend.ops->make_keepable(&driver.backend));
    }
    return config;
}

bool start_first_daemon(void)
{
    struct device_config config = configure();
    gpupool_error *error = device_open(&driver.backend, &config, NULL, &world.device);
    if (!error && config.deposits)
        error = deposits_start(config.deposits, 0);
    if (!error)
        error = device_start(world.device);
    EXPECT(!error || (error->status == STATUS_OUT_OF_HOST_MEMORY && faults[FAULT_MALLOC].count));
    if (error && world.device) {
        device_close(world.device);
        world.device = NULL;
    }
    error_free(error);
    return world.device != NULL;
}

/* ---- A restore ---- */

static gpupool_error *find_tenant(void *state, const char *name, bool is_needed,
                                  struct tenant **out)
{
    (void)state, (void)is_needed;
    size_t index = 0;
    for (; strcmp(model.tenants[index].real.name, name) != 0; index++)
        EXPECT(index + 1 < TENANTS);
    *out = &model.tenants[index].real;
    return NULL;
}

static gpupool_error *restore(struct start *start)
{
    struct device_config config = configure();
    struct device_past past = {.journal_key = deposits_journal_after(config.deposits, 0),
                               .tenants = {NULL, find_tenant, calls_recall}};
    EXPECT(past.journal_key && !deposits_journal_after(config.deposits, past.journal_key));
    TRY(saved_open(deposits_find(config.deposits, past.journal_key), &start->saved));
    past.saved = start->saved;
    TRY(device_open(&driver.backend, &config, &past, &start->device));
    start->has_opened = true;
    start->must_finish = survivors_lose_refused();
    TRY(deposits_start(config.deposits, 0));
    /* A long restore counts against lingers, and not against TTLs. */
    if (one_in(4))
        pass_time(below(3 * SECOND));
    return device_start(start->device);
}

static void run_start(void *argument)
{
    struct start *start = argument;
    start->error = restore(start);
}

/* Whether it came to an end before it was killed. */
static bool run_until_killed(struct start *start, bool may_kill)
{
    uint64_t odds = may_kill && one_in(3) ? 2 + below(2 * vault_count()) : 0;
    uint64_t late_odds = may_kill && one_in(8) ? 3 : odds;
    thread_start(MAIN_THREAD, run_start, start);
    for (thread_run(MAIN_THREAD); thread_is_alive(MAIN_THREAD); thread_run(MAIN_THREAD)) {
        if (!start->must_finish && !driver.is_lost &&
            one_in(start->has_opened ? late_odds : odds)) {
            tally(start->has_opened ? ON_crash_in_handover : ON_crash_in_restore);
            return false;
        }
    }
    return true;
}

static bool is_any_budget_too_small(void)
{
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        if (world.heap_bytes[heap] < survivors_needed_bytes(heap))
            return true;
    return false;
}

/* Lack of host memory must never pass for damage, since an operator would discard the state. */
static void judge_refusal(struct start *start, struct moment began)
{
    uint64_t allowed = excuses_since(began);
    if (allowed & IS(INTERNAL))
        allowed |= IS(OUT_OF_MEMORY) | IS(UNAVAILABLE);
    if (is_any_budget_too_small())
        allowed |= IS(INVALID_ARGUMENT);
    if (strstr(start->error->message, "damaged"))
        fail("a sound journal was refused: %s", start->error->message);
    /* Once it has changed the vault, only giving back what is over its budget can fail. */
    EXPECT(start->has_opened ? allowed & IS(INTERNAL) : allowed);
    answer(ON_restore, start->error, allowed);

    saved_close(start->saved);
    start->saved = NULL;
    if (!start->has_opened)
        expect_nothing_left();
}

/* False if it was killed or refused, and then its process has ended. */
static bool try_daemon(bool may_kill)
{
    struct start start = {0};
    struct moment began = moment_now();
    uint64_t vault_changes = vault_change_count();
    threads_reset();
    model.now = 0;
    pass_time(below(SECOND));
    uint64_t began_at = model.now;
    survivors_forget_refusals();
    calls_forget_recalls();

    world.is_restoring = true;
    bool has_ended = run_until_killed(&start, may_kill);
    world.is_restoring = false;
    if (!start.has_opened)
        EXPECT_EQUAL(vault_change_count(), vault_changes);
    if (has_ended && start.error)
        judge_refusal(&start, began);
    saved_close(start.saved);
    if (!has_ended || start.error) {
        process_end();
        return false;
    }
    world.device = start.device;
    survivors_after_restore(began_at);
    tally(ON_restore);
    return true;
}

/* Larger or smaller, and often just enough or just too little. */
static uint64_t pick_budget(enum heap_kind heap)
{
    uint64_t needed = survivors_needed_bytes(heap), bytes;
    uint64_t most = heap == HEAP_DEVICE ? world.device_bytes : 64 * MIB;
    if (one_in(3))
        bytes = most;
    else if (one_in(2))
        bytes = subtract_floor(needed, below(2));
    else
        bytes = below(most);
    return min_u64(max_u64(bytes, 4 * GRANULE), most);
}

static void restart(void)
{
    uint64_t known_bytes[HEAP_COUNT], known_cache_bytes = world.cache_bytes;
    memcpy(known_bytes, world.heap_bytes, sizeof known_bytes);
    for (size_t tries = 1;; tries++) {
        bool is_last = tries == MOST_TRIES;
        memcpy(world.heap_bytes, known_bytes, sizeof known_bytes);
        enum heap_kind heap = one_in(2) ? HEAP_DEVICE : (enum heap_kind)below(HEAP_COUNT);
        if (!is_last && known_bytes[heap] && blunders(4))
            world.heap_bytes[heap] = pick_budget(heap);
        world.cache_bytes = blunders(12) ? pick_cache_bytes() : known_cache_bytes;
        if (blunders(16))
            vault_lose_one();

        faults_are_paused = is_last;
        bool serves = try_daemon(!is_last && !world.is_scripted);
        faults_are_paused = false;
        EXPECT(serves || !is_last);
        if (!serves)
            continue;
        if (world.heap_bytes[heap] != known_bytes[heap])
            tally(world.heap_bytes[heap] > known_bytes[heap] ? ON_budget_raised
                                                             : ON_budget_lowered);
        return;
    }
}

/* ---- A crash ---- */

static void tally_crash(void)
{
    tally(ON_crash);
    if (driver.is_in_plan)
        tally(ON_crash_in_plan);
    if (driver.is_in_clear)
        tally(ON_crash_in_clear);
    if (calls_have_evicted())
        tally(ON_crash_in_eviction);
    if (world.device->ledger.unreclaimed_count)
        tally(ON_crash_in_reclaiming);
    EACH_BLOCK (block) {
        if (block->write_pins) {
            tally(ON_crash_in_transfer);
            break;
        }
    }
}

void step_crash(void)
{
    check_free_memory();
    check_journal_file();
    tally_crash();
    survivors_before_crash();
    process_end();
    /* On the host the driver does not count what only the vault keeps. */
    if (!world.is_host && one_in(4))
        step_other_processes();
    restart();
    if (!model.has_failed)
        expect_pool_files_zero();
    check_step();
    close_unanswered_mappings();
    check_step();
}
