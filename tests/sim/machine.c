/* The steps of time, operators, schedulers and other processes. */
#include "tests/sim/clients.h"
#include "tests/sim/driver.h"

void pass_time(uint64_t duration)
{
    clock_pass(duration, false);
    model.now += duration;
}

void step_time(void)
{
    const struct model_lease *lease = &model.leases[below(LEASES)];
    if (one_in(30)) {
        clock_pass(SECOND + below(HOUR), true);
        model.now += 250 * MILLISECOND;
        tally(ON_daemon_paused);
    } else if (lease->is_live && lease->deadline - model.now < 2 * SECOND) {
        /* To the very end of a lease, or just short of it. */
        pass_time(lease->deadline - model.now - below(2));
    } else if (one_in(300)) {
        pass_time(below(MINUTE));
    } else {
        pass_time(below(one_in(20) ? 5 * SECOND : 500 * MILLISECOND));
    }
}

void step_other_processes(void)
{
    if (!world.has_other_processes)
        return;
    uint64_t free_bytes = driver_free_bytes();
    uint64_t most = one_in(2) ? min_u64(free_bytes, world.headroom_bytes) : free_bytes;
    uint64_t more = one_in(4) ? most : below(most);
    driver_set_others(one_in(2) ? below(driver.others_bytes) : driver.others_bytes + more);
    tally(ON_neighbour_changed);
}

void step_set_quota(void)
{
    struct model_tenant *tenant = &model.tenants[below(ADMIN)];
    uint64_t total = world.device_bytes;
    uint64_t exact = model_used_bytes((size_t)(tenant - model.tenants)) + below(3) * GRANULE;
    if (one_in(3))
        tenant->quota_bytes = NO_QUOTA;
    else if (blunders(4))
        tenant->quota_bytes = exact;
    else
        tenant->quota_bytes = below(total);
    tenant->real.quota_bytes = tenant->quota_bytes;
    tally(ON_set_quota);
}

/* A tenant nearly reaches a limit through what it has on other devices, or gives all that up. */
void step_crowd(void)
{
    struct model_tenant *tenant = &model.tenants[below(ADMIN)];
    bool is_crowding = one_in(2);
    if (calls_open_count())
        return;
#define CROWD(name, limit) \
    tenant->real.name -= tenant->elsewhere.name; \
    tenant->elsewhere.name = is_crowding && one_in(3) ? limit - tenant->real.name - below(3) : 0; \
    tenant->real.name += tenant->elsewhere.name;
    TENANT_LIMITS(CROWD)
}

static gpupool_error *run_trim(struct job *job)
{
    (void)job;
    TRY(device_await_all_reclaiming(world.device));
    return device_trim(world.device, UINT64_MAX);
}

static void on_trimmed(struct job *job, gpupool_error *error)
{
    model_advance();
    call_close(call_of(job), error, IS(OK));
}

void step_trim(void)
{
    struct call *call = call_open(&(struct order){.topic = ON_trim});
    if (call)
        call_submit(call, run_trim, on_trimmed);
}

void step_reset_peaks(void)
{
    struct counters counters;
    device_read_counters(world.device, &counters);
    ledger_reset_peaks(device_enter(world.device));
    device_leave(world.device);
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        model.heaps[heap].peak_bytes = counters.heaps[heap].active_bytes;
        driver.peak_bytes[heap] =
            max_u64(driver.held_bytes[heap], counters.heaps[heap].reserved_bytes);
    }
    tally(ON_reset_peaks);
}

static struct model_lease *find_unbound_lease(void)
{
    EACH_LEASE (lease)
        if (lease->is_live && lease->tenant == ADMIN && !lease->parent && !lease->limit_bytes &&
            !lease->reserve_bytes)
            return lease;
    return NULL;
}

static uint64_t up_to(uint64_t bytes)
{
    return bytes && one_in(4) ? 1 + below(bytes) : bytes;
}

static void ask_for_what_is_promised(const struct model_lease *lease)
{
    struct counters counters;
    device_read_counters(world.device, &counters);
    enum heap_kind heap = one_in(2) ? HEAP_DEVICE : (enum heap_kind)below(HEAP_COUNT);
    struct order order = {.caller = {ADMIN, false, lease->id}, .count = 1, .ttl = SECOND};
    if (one_in(3)) {
        order.topic = ON_reserve;
        order.promise = ON_kept_reservable;
        order.caller.lease_id = 0;
        order.reserve_bytes = round_up(up_to(counters.reservable_bytes), GRANULE);
    } else if (one_in(2)) {
        order.topic = ON_allocate;
        order.promise = ON_kept_largest_block;
        order.specs[0] = spec_of(heap, up_to(counters.heaps[heap].largest_block_bytes), false);
    } else {
        order.topic = ON_allocate_mappable;
        order.promise = ON_kept_largest_mappable;
        order.specs[0] = spec_of(heap, up_to(counters.heaps[heap].largest_mappable_bytes), true);
    }
    if (order.reserve_bytes || order.specs[0].size_bytes)
        order_send(&order, order.reserve_bytes ? start_acquire : start_allocate);
}

/* A scheduler reads a promise and takes the daemon at its word, while nothing else changes. */
void step_probe(void)
{
    run_threads_out();
    /* The promises cover memory that is still on its way back. */
    for (uint64_t count = below(3); count > 0; count--) {
        static void (*const frees[])(void) = {step_free, step_free, step_unmap, step_release};
        frees[below(COUNT_OF(frees))]();
        check_step();
    }
    struct model_lease *lease = find_unbound_lease();
    if (!lease || driver.others_bytes != driver.sampled_others_bytes)
        return;
    uint64_t allocations = model.tenants[ADMIN].real.allocations, evictions = model.evictions;
    ask_for_what_is_promised(lease);
    check_step();
    run_threads_out();
    if (model.evictions == evictions && model.tenants[ADMIN].real.allocations > allocations)
        free_newest_block(lease);
}
