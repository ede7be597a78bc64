/* The steps that get names evicted, and the rules for each eviction. */
#include "tests/sim/cache.h"
#include "tests/sim/driver.h"

/* The heaps, as bits, in which its blocks could be evicted for anyone. */
static unsigned heaps_gained(const struct model_name *name, bool *out_draws)
{
    unsigned heaps = 0;
    *out_draws = false;
    EACH_BLOCK (block) {
        if (block->name == name && !block->is_wrapped && !block->source)
            heaps |= 1U << block->heap;
        if (block->name == name && block->source)
            *out_draws = true;
    }
    return heaps;
}

/* One that has been unused for longer, and would serve in every way, must have gone first. */
static void check_order(const struct model_name *victim, size_t owner, size_t asker)
{
    bool draws, other_draws;
    unsigned heaps = heaps_gained(victim, &draws);
    EXPECT(heaps || (draws && owner == asker));
    for (size_t i = 0; !draws && i < (size_t)TENANTS * NAMES; i++) {
        const struct model_name *other = &model.tenants[i / NAMES].names[i % NAMES];
        if (other == victim || !model_name_can_be_evicted(other) ||
            (owner == asker && i / NAMES != asker) || heaps & ~heaps_gained(other, &other_draws))
            continue;
        EXPECT_WITHIN(other->used_at, victim->used_at, UINT64_MAX);
        tally(ON_newer_name_spared);
    }
}

uint64_t order_whole_bytes(const struct order *order)
{
    if (order->reserve_bytes)
        return round_up(order->reserve_bytes, GRANULE);
    if (order->count > 1 || order->specs[0].heap != HEAP_DEVICE || order->specs[0].alignment > 256)
        return 0;
    return round_up(order->specs[0].size_bytes, GRANULE);
}

/* Such an order must still lack memory, even with all of the cache's, or the owner's quota. */
static void check_need(const struct order *order, size_t owner, size_t asker)
{
    uint64_t bytes = order_whole_bytes(order);
    if (bytes == 0)
        return;
    if (owner == asker && model_is_over_quota(asker, bytes + model_most_stranded(asker)))
        tally(ON_evicted_for_quota);
    else
        EXPECT(bytes > ledger_whole_bytes(&world.device->ledger, HEAP_DEVICE));
}

void on_eviction(const char *tenant_name, const char *text)
{
    size_t owner = 0, index = 0;
    while (strcmp(model.tenants[owner].real.name, tenant_name) != 0)
        owner++;
    while (strcmp(name_texts[index], text) != 0)
        index++;
    struct model_name *name = &model.tenants[owner].names[index];
    if (put_at_work().exists)
        fail("a put has evicted a name");
    struct call *call = call_of(world.device->running_job);
    const struct model_lease *lease = model_lease_of(call->order.caller);
    size_t asker = lease ? lease->tenant : call->order.caller.tenant;

    EXPECT(model_name_can_be_evicted(name) && (lease || call->is_reserving));
    check_order(name, owner, asker);
    if (lease && lease->is_confined)
        EXPECT(owner == asker);
    else if (call->order.is_alone && !call_excuses(call))
        check_need(&call->order, owner, asker);
    if (owner != asker && heaps_gained(name, &(bool){false}) == 1U << HEAP_DEVICE) {
        call->has_emptied_cache = true;
        if (world.device->ledger.activity.cache_entries)
            tally(ON_entries_went_before_name);
    }
    EACH_BLOCK (block) {
        if (block->name != name)
            continue;
        model.evicted_bytes += block->rounded_bytes;
        if (block->source || block->outlived_bytes)
            tally(block->source ? ON_evicted_within_reservation : ON_evicted_after_reservation);
    }
    model.evictions++;
    model.has_unseen_ends = true;
    call->has_evicted = true;
    tally(call->is_reserving ? ON_evicted_for_reservation : ON_evict);
    model_delete_name(name);
    model_collect();
}

/* A writer seals some of its blocks as evictable, and lets go of them. */
void step_publish(void)
{
    struct caller caller = pick_holder();
    struct model_lease *lease = model_lease_of(caller);
    struct model_name wanted = {.exists = true, .is_evictable = true, .linger = HOUR};
    size_t index = below(NAMES), most = 1 + below(NAME_BLOCKS);
    if (!lease)
        return;
    EACH_BLOCK (block)
        if (block->holders == bit_of(lease) && !block->name && wanted.count < most &&
            (block->rounded_bytes > MIB || one_in(4)))
            wanted.ids[wanted.count++] = block->id;
    if (!wanted.count || model.tenants[lease->tenant].names[index].exists)
        return;
    open_name(caller, index, true);
    check_step();
    seal_name(caller, index, wanted);
    check_step();
    device_free(world.device, scope_of(caller), caller.lease_id, wanted.ids, wanted.count);
    for (size_t i = 0; i < wanted.count; i++)
        if (model_block(wanted.ids[i]))
            model_let_go(lease, model_block(wanted.ids[i]));
}

/* At the limit, just past it, or anywhere up to a little more. */
static uint64_t near(uint64_t limit)
{
    if (one_in(3))
        return max_u64(limit, 1);
    if (blunders(3))
        return limit + 1;
    return max_u64(below(limit + limit / 8), 1);
}

static uint64_t quota_left(size_t tenant)
{
    return subtract_floor(model.tenants[tenant].quota_bytes,
                          model_used_bytes(tenant) - model_evictable_bytes(tenant));
}

static struct order press_with_reservation(size_t tenant, const struct counters *counters)
{
    uint64_t most = min_u64(counters->reservable_bytes, quota_left(tenant));
    struct order order = {ON_reserve, .caller.tenant = tenant, .ttl = SECOND,
                          .reserve_bytes = round_up(near(most), GRANULE)};
    order.must_fail = order.reserve_bytes > most && !faults[FAULT_MALLOC].count;
    if (order.reserve_bytes <= most && !model_most_stranded(tenant) &&
        !model.tenants[tenant].elsewhere.leases)
        order.promise = ON_kept_reservable;
    return order;
}

static struct order press_with_blocks(struct model_lease *lease, const struct counters *counters)
{
    enum heap_kind heap = one_in(4) ? (enum heap_kind)below(HEAP_COUNT) : HEAP_DEVICE;
    uint64_t most = round_down(
        min_u64(counters->heaps[heap].largest_block_bytes, quota_left(lease->tenant)), 256);
    uint64_t bytes = near(most + (one_in(2) ? root_of(lease)->reserve_bytes : 0));
    struct order order = {ON_allocate,
                          {lease->tenant, false, lease->id},
                          .count = one_in(2) ? 1 : 1 + below(ORDER_SPECS)};
    for (size_t i = 0; i < order.count; i++)
        order.specs[i] = spec_of(i && one_in(4) ? (enum heap_kind)below(HEAP_COUNT) : heap,
                                 max_u64(bytes / order.count, 1), false);
    if (heap == HEAP_DEVICE && one_in(4)) {
        order.topic = ON_allocate_mappable;
        order.specs[0].is_mappable = true;
    } else if (order.count == 1 && bytes <= most && !lease->is_confined &&
               !model_is_over_limit(lease, round_up(bytes, 256)) &&
               !model.tenants[lease->tenant].elsewhere.allocations) {
        order.promise = ON_kept_largest_block;
    }
    return order;
}

/* Any tenant asks for about all that it could have, often while nothing else changes. */
void step_press(void)
{
    struct counters counters;
    run_threads_out();
    struct model_lease *lease = model_lease_of(pick_caller());
    if (!lease || driver.others_bytes != driver.sampled_others_bytes)
        return;
    struct model_tenant *tenant = &model.tenants[lease->tenant];
    if (lease->tenant != ADMIN && model_evictable_bytes(lease->tenant) && blunders(3)) {
        tenant->quota_bytes =
            model_used_bytes(lease->tenant) + below(world.heap_bytes[HEAP_DEVICE] / 8);
        tenant->real.quota_bytes = tenant->quota_bytes;
    }
    device_read_counters(world.device, &counters);
    struct order order;
    if (one_in(3))
        order = press_with_reservation(lease->tenant, &counters);
    else
        order = press_with_blocks(lease, &counters);
    order.is_alone = !blunders(3);
    if (!order.is_alone) {
        order.must_fail = false;
        order.promise = 0;
    }
    uint64_t newest = model.block_count, evictions = model.evictions;
    order_send(&order, order.reserve_bytes ? start_acquire : start_allocate);
    if (!order.is_alone)
        return;
    check_step();
    run_threads_out();
    if (order.promise && model.evictions > evictions)
        tally(ON_promise_kept_by_evicting);
    if (model.evictions == evictions && model.block_count > newest)
        free_newest_block(lease);
}
