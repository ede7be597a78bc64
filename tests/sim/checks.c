/* Compares the ledger and the driver with the model. */
#include "tests/sim/cache.h"
#include "tests/sim/driver.h"

/* The core's own recount costs as much as many steps. */
enum { STEPS_BETWEEN_RECOUNTS = 16 };

#define LARGEST_EXTENT (8 * MIB)

/* The model's blocks, added up. */
struct sums {
    struct usage heaps[HEAP_COUNT], leases[LEASES][HEAP_COUNT];
    uint64_t orphaned_bytes[HEAP_COUNT], wrapped_bytes, wrapped_count;
    uint64_t shared_pool_bytes; /* Live in the device heap's shared pool. */
    /* The most that live blocks keep of the device heap outside the pools of the living. */
    uint64_t scattered_bytes;
    uint64_t dedicated_bytes[LEASES], gain_bytes[HEAP_COUNT];
    /* Of the device heap: what no lease holds, what can be evicted, and of that what lies on the
     * extents of ended reservations. */
    uint64_t unheld_bytes, evictable_bytes, stranded_bytes, stranded_count;
    struct tenant_counts tenants[TENANTS];
};

void check_contents(const struct block *block, uint64_t offset, uint64_t size, uint64_t address)
{
    for (uint64_t done = 0; done < size;) {
        struct run expected = runs_at(&block->contents, offset + done);
        struct run actual = memory_load(address + done);
        if (actual.value != expected.value)
            fail("allocation %" PRIu64 " holds %d at offset %" PRIu64 ", not %d (%d is garbage)",
                 block->id, actual.value, offset + done, expected.value, GARBAGE);
        done = min_u64(expected.end - offset, actual.end - address);
    }
}

static void check_all_contents(void)
{
    static uint64_t checked_changes;
    if (checked_changes == driver.changes)
        return;
    checked_changes = driver.changes;
    EACH_BLOCK (block)
        check_contents(block, 0, block->is_wrapped ? block->size_bytes : block->rounded_bytes,
                       block->address);
}

static void add_usage(struct usage *usage, const struct block *block)
{
    usage->active_bytes += block->rounded_bytes;
    if (!block->is_wrapped)
        usage->requested_bytes += block->size_bytes;
    usage->count++;
}

static void add_named(struct sums *sums, const struct block *block)
{
    if (block->name->is_evictable)
        sums->tenants[block->tenant].evictable_allocations++;
    if (!block->source && model_name_can_be_evicted(block->name))
        sums->gain_bytes[block->heap] += block->rounded_bytes;
    if (block->heap != HEAP_DEVICE || model_name_is_held(block->name))
        return;
    sums->unheld_bytes += block->rounded_bytes;
    if (!block->source && model_name_can_be_evicted(block->name)) {
        sums->evictable_bytes += block->rounded_bytes;
        if (block->outlived_bytes && !block->is_mappable) {
            sums->stranded_bytes += block->rounded_bytes;
            sums->stranded_count++;
        }
    }
}

static void add_block(struct sums *sums, const struct block *block)
{
    if (block->is_wrapped) {
        sums->wrapped_bytes += block->size_bytes;
        sums->wrapped_count++;
    } else {
        add_usage(&sums->heaps[block->heap], block);
    }
    for (uint32_t rest = block->holders; rest; rest &= rest - 1)
        add_usage(&sums->leases[__builtin_ctz(rest)][block->heap], block);
    if (!block->holders && !block->name)
        sums->orphaned_bytes[block->heap] += block->rounded_bytes;
    if (block->is_mappable && block->source)
        sums->dedicated_bytes[block->source - model.leases] += block->rounded_bytes;
    if (round_down(block->address, TIB) == driver.pool_bases[HEAP_DEVICE])
        sums->shared_pool_bytes += block->rounded_bytes;
    else if (block->heap == HEAP_DEVICE && block->is_mappable)
        sums->scattered_bytes += block->rounded_bytes;
    else if (block->heap == HEAP_DEVICE && !block->is_wrapped && !block->source)
        sums->scattered_bytes += block->rounded_bytes + 2 * LARGEST_EXTENT;
    if (block->name)
        add_named(sums, block);
    sums->tenants[block->tenant].allocations++;
    if (block->is_mappable || block->is_wrapped)
        sums->tenants[block->tenant].dedicated_count++;
    sums->tenants[block->tenant].mappings += block->mappings;
}

static void check_block(struct ledger *ledger, struct sums *sums, const struct block *block)
{
    const struct allocation *real =
        allocation_after(ledger, tenant_scope(&model.tenants[block->tenant].real), block->id - 1);
    EXPECT(real && real->id == block->id && allocation_is_live(real));
    EXPECT_EQUAL(allocation_address(ledger, real), block->address);
    const struct shared_owners *owners = real->shared_owners;
    uint64_t holders = (uint64_t)__builtin_popcount(block->holders);
    EXPECT_EQUAL(owners ? owners->hold_count : 1, holders);
    EXPECT_EQUAL(owners && owners->is_sealed, block->is_sealed);
    if (owners)
        sums->tenants[block->tenant].holds += holders;
}

static void check_lease(struct ledger *ledger, struct sums *sums, const struct model_lease *lease)
{
    const struct lease *real = lease_find(ledger, ALL_TENANTS, lease->id);
    EXPECT_EQUAL(real != NULL, lease->is_live);
    if (!real)
        return;
    EXPECT_EQUAL(real->deadline, lease->deadline);
    EXPECT(real->account->tenant == &model.tenants[lease->tenant].real);
    EXPECT(!lease_find(ledger, tenant_scope(&model.tenants[(lease->tenant + 1) % TENANTS].real),
                       lease->id));
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        EXPECT(memcmp(&real->heap_usages[heap].usage, &sums->leases[lease - model.leases][heap],
                      sizeof(struct usage)) == 0);
    EXPECT_EQUAL(real->held_bytes, model_held_bytes(model_family(lease)));
    EXPECT(!lease->limit_bytes || real->held_bytes <= lease->limit_bytes);
    if (lease->reserve_bytes) {
        EXPECT_EQUAL(real->reservation->active_bytes, model_drawing_bytes(lease));
        EXPECT_WITHIN(real->reservation->active_bytes, 0, lease->reserve_bytes);
    }
    sums->tenants[lease->tenant].leases++;
}

static void check_name(struct tenant_account *account, const struct model_name *name,
                       const char *text)
{
    const struct name *real = name_find(account, text);
    EXPECT_EQUAL(real != NULL, name->exists);
    if (!real)
        return;
    EXPECT_EQUAL(real->writer != NULL, name->writer != NULL);
    EXPECT_EQUAL(real->writer_id, name->writer_id);
    EXPECT_EQUAL(real->is_lingering, !name->writer && !name->is_kept && !model_name_is_held(name));
    if (real->is_lingering)
        EXPECT_EQUAL(real->deadline, name->deadline);
    EXPECT_EQUAL(real->is_evictable, name->is_evictable);
    EXPECT_EQUAL(real->count, name->count);
    EXPECT_EQUAL(real->metadata_bytes, name->metadata_bytes);
    for (size_t i = 0; i < name->count; i++)
        EXPECT_EQUAL(real->allocations[i]->id, name->ids[i]);
    for (size_t i = 0; i < name->metadata_bytes; i++)
        EXPECT_EQUAL(((const uint8_t *)name_metadata(real))[i], name->metadata_value);
}

static bool is_all_reclaimed(const struct ledger *ledger)
{
    return device_is_between_jobs() && !ledger->retired_count && !ledger->unreclaimed_count &&
           !ledger->dropped_count && LIST_EMPTY(&ledger->closing);
}

static uint64_t unclear_refusals(void)
{
    if (calls_are_reserving())
        return model.unclear_refusals + 1;
    return model.unclear_refusals;
}

static void check_tenant(struct ledger *ledger, struct tenant_counts counts, size_t index)
{
    const struct model_tenant *tenant = &model.tenants[index];
    struct tenant_account *account = account_find(ledger, &tenant->real);
    for (size_t i = 0; i < NAMES; i++) {
        check_name(account, &tenant->names[i], name_texts[i]);
        if (tenant->names[i].exists)
            counts.names++;
        counts.metadata_bytes += tenant->names[i].metadata_bytes;
    }
    /* Dedicated memory counts from before it is made until after it is released. */
    if (!is_all_reclaimed(ledger))
        counts.dedicated_count =
            max_u64(counts.dedicated_count,
                    tenant->real.dedicated_count - tenant->elsewhere.dedicated_count);
#define CHECK_COUNT(name, limit) \
    EXPECT_EQUAL(tenant->real.name, counts.name + tenant->elsewhere.name); \
    EXPECT_WITHIN(tenant->real.name, 0, limit);
    TENANT_LIMITS(CHECK_COUNT)

    EXPECT_EQUAL(account ? account->used_bytes : 0, model_used_bytes(index));
    EXPECT_EQUAL(account ? account_evictable_bytes(ledger, account) : 0,
                 model_evictable_bytes(index));
    EXPECT_EQUAL(account ? account->live_leases : 0, counts.leases);
    EXPECT_WITHIN(account ? account->num_quota_refusals : 0, tenant->quota_refusals,
                  tenant->quota_refusals + unclear_refusals());
}

/* A tenant's lists have all that is its own, and nothing else. */
static void check_lists(struct ledger *ledger, struct tenant_counts counts, size_t index)
{
    struct scope scope = tenant_scope(&model.tenants[index].real);
    for (const struct lease *lease = lease_after(ledger, scope, 0); lease;
         lease = lease_after(ledger, scope, lease->id)) {
        EXPECT(model_lease_of((struct caller){index, false, lease->id}));
        counts.leases--;
    }
    for (const struct allocation *real = allocation_after(ledger, scope, 0); real;
         real = allocation_after(ledger, scope, real->id)) {
        EXPECT(allocation_account(real)->tenant == scope.tenant);
        if (allocation_is_live(real))
            counts.allocations--;
    }
    for (const struct name *name = name_after(ledger, scope, 0); name;
         name = name_after(ledger, scope, name->id))
        EXPECT(name->account->tenant == scope.tenant);
    const struct event *event = event_after(ledger, scope, 0);
    EXPECT(!event || event->subject.tenant == scope.tenant);
    EXPECT(counts.leases == 0 && counts.allocations == 0);

    struct holder_summary holders[EVENT_HOLDERS];
    size_t count = ledger_biggest_holders(ledger, scope, HEAP_DEVICE, holders, EVENT_HOLDERS);
    for (size_t i = 0; i < count; i++)
        EXPECT(model_lease_of((struct caller){index, false, holders[i].id}) &&
               holders[i].bytes <= holders[i ? i - 1 : 0].bytes);
}

static void check_heap(const struct heap_counters *real, const struct sums *sums,
                       enum heap_kind kind)
{
    const struct model_heap *heap = &model.heaps[kind];
    EXPECT_EQUAL(real->total_bytes, world.heap_bytes[kind]);
    EXPECT_EQUAL(real->active_bytes, sums->heaps[kind].active_bytes);
    EXPECT_EQUAL(real->requested_bytes, sums->heaps[kind].requested_bytes);
    EXPECT_EQUAL(real->orphaned_bytes, sums->orphaned_bytes[kind]);
    EXPECT_EQUAL(real->peak_active_bytes, heap->peak_bytes);
    EXPECT_EQUAL(real->num_allocs, heap->allocs);
    EXPECT_EQUAL(real->num_frees, heap->frees);
    EXPECT_WITHIN(real->num_oom, heap->ooms, heap->ooms + unclear_refusals());
    EXPECT_WITHIN(real->pool_hits, heap->sure_hits, heap->allocs - heap->sure_misses);
    EXPECT_EQUAL(real->pool_misses, heap->allocs - real->pool_hits);
    /* A device that fails as it starts keeps what it had over a lowered budget. */
    EXPECT_WITHIN(real->reserved_bytes, real->active_bytes,
                  model.has_failed ? driver.peak_bytes[kind] : world.heap_bytes[kind]);
    EXPECT_EQUAL(real->cached_bytes, real->reserved_bytes - real->active_bytes);
    EXPECT_WITHIN(real->peak_reserved_bytes, real->reserved_bytes, driver.peak_bytes[kind]);
    EXPECT_WITHIN(real->available_bytes, 0,
                  world.heap_bytes[kind] - real->active_bytes + sums->gain_bytes[kind]);
    EXPECT_WITHIN(real->largest_block_bytes, 0, real->available_bytes);
    if (!device_is_between_jobs())
        return;
    EXPECT_EQUAL(real->reserved_bytes, driver.held_bytes[kind]);
    /* One that could not be deposited, mapped or cleared goes straight back, and does not count. */
    uint64_t failures = faults[FAULT_DRIVER].count + driver.unfilled_granules;
    if (world.has_vault)
        failures += faults[FAULT_MALLOC].count;
    EXPECT_WITHIN(real->extents_created, subtract_floor(driver.created[kind], failures),
                  driver.created[kind]);
}

static uint64_t undrawn_bytes(const struct sums *sums, bool is_external)
{
    uint64_t undrawn = 0;
    EACH_LEASE (lease) {
        if (!lease->is_live || !lease->reserve_bytes || lease->is_external != is_external)
            continue;
        uint64_t drawn =
            driver_mapped_bytes(lease->pool_base) + sums->dedicated_bytes[lease - model.leases];
        EXPECT_WITHIN(drawn, 0, lease->reserve_bytes);
        undrawn += lease->reserve_bytes - drawn;
    }
    return undrawn;
}

static uint64_t promised_bytes(const struct sums *sums)
{
    uint64_t pooled = undrawn_bytes(sums, false), external = undrawn_bytes(sums, true);
    uint64_t by_others = driver.sampled_others_bytes - driver.least_others_bytes;
    if (external && by_others)
        tally(ON_neighbour_drew);
    return pooled + subtract_floor(external, by_others);
}

/* Of an ended reservation, only the extents beneath blocks that outlive it may stay. */
static void check_released(const struct sums *sums)
{
    uint64_t pooled = driver_mapped_bytes(driver.pool_bases[HEAP_DEVICE]);
    EACH_LEASE (lease)
        if (lease->is_live && lease->reserve_bytes)
            pooled += driver_mapped_bytes(lease->pool_base);
    EXPECT_WITHIN(driver.held_bytes[HEAP_DEVICE], pooled, pooled + sums->scattered_bytes);
}

/* With nothing on its way back, the driver alone says what can be had. */
static void check_capacity(const struct counters *real, const struct sums *sums)
{
    uint64_t free_bytes = driver_free_bytes() + driver.others_bytes - driver.sampled_others_bytes;
    uint64_t promised = promised_bytes(sums);
    uint64_t cached = driver_mapped_bytes(driver.pool_bases[HEAP_DEVICE]) - sums->shared_pool_bytes;
    uint64_t kept = max_u64(world.headroom_bytes, world.slack_bytes) + promised;
    uint64_t taken =
        driver.held_bytes[HEAP_DEVICE] + undrawn_bytes(sums, false) + undrawn_bytes(sums, true);
    EXPECT_WITHIN(taken, 0, world.heap_bytes[HEAP_DEVICE]);
    uint64_t in_budget = world.heap_bytes[HEAP_DEVICE] - taken;
    /* The cache's pages count as if the driver had them back. */
    uint64_t lent = real->cache_reserved_bytes;
    uint64_t room =
        round_down(min_u64(subtract_floor(free_bytes + lent, kept), in_budget + lent), GRANULE);
    EXPECT_EQUAL(real->device_free_bytes, free_bytes);
    EXPECT_EQUAL(real->bar1_free_bytes, driver.sampled_bar1_bytes);
    EXPECT_EQUAL(real->promised_bytes, promised);
    /* An ended reservation's extent comes back whole, or stays for another block. */
    uint64_t least = cached + sums->evictable_bytes - sums->stranded_bytes;
    uint64_t most = cached + sums->evictable_bytes + sums->stranded_count * 2 * LARGEST_EXTENT;
    /* Without host memory it may have failed to give back its others, which would go then. */
    if (sums->stranded_count && faults[FAULT_MALLOC].count)
        most = world.heap_bytes[HEAP_DEVICE];
    EXPECT_WITHIN(real->available_bytes,
                  min_u64(subtract_floor(free_bytes + least, world.headroom_bytes + promised),
                          in_budget + least),
                  min_u64(subtract_floor(free_bytes + most, world.headroom_bytes + promised),
                          in_budget + most));
    EXPECT_WITHIN(real->reservable_bytes, room, real->available_bytes);
    EXPECT_WITHIN(real->largest_block_bytes, room, room + round_up(most, GRANULE));
    if (!faults[FAULT_MALLOC].count)
        check_released(sums);
    if (!driver.others_grown_bytes)
        EXPECT_WITHIN(driver_free_bytes(), kept, UINT64_MAX);
}

static void check_counters(struct ledger *ledger, const struct sums *sums)
{
    struct counters real;
    uint64_t leases = 0, refusals = 0;
    ledger_read_counters(ledger, &real);
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        check_heap(&real.heaps[heap], sums, heap);
#define CHECK_SAME(name, kind, help) EXPECT_EQUAL(real.name, real.heaps[HEAP_DEVICE].name);
    POOL_COUNTERS(CHECK_SAME)
    for (size_t i = 0; i < TENANTS; i++) {
        leases += sums->tenants[i].leases;
        refusals += model.tenants[i].quota_refusals;
    }
    check_cache_counters(&real);
    EXPECT_EQUAL(real.device_total_bytes, world.device_bytes);
    EXPECT_EQUAL(real.wrapped_bytes, sums->wrapped_bytes);
    EXPECT_EQUAL(real.wrapped_allocs, sums->wrapped_count);
    EXPECT_EQUAL(real.host_to_device_transfers, model.writes);
    EXPECT_EQUAL(real.device_to_host_transfers, model.reads);
    EXPECT_EQUAL(real.total_transferred_bytes, model.moved_bytes);
    EXPECT_EQUAL(real.transfer_nanoseconds, model.moving_time);
    EXPECT_EQUAL(real.live_leases, leases);
    EXPECT_EQUAL(real.leases_granted, model.granted);
    EXPECT_EQUAL(real.leases_expired, model.expired);
    EXPECT_EQUAL(real.num_evictions, model.evictions);
    EXPECT_EQUAL(real.evicted_bytes, model.evicted_bytes);
    EXPECT_EQUAL(real.unheld_bytes, sums->unheld_bytes);
    EXPECT_EQUAL(real.evictable_bytes, sums->evictable_bytes);
    EXPECT_WITHIN(real.num_quota_refusals + model.forgotten_refusals, refusals,
                  refusals + unclear_refusals());
    if (model.has_failed)
        EXPECT(!real.available_bytes && !real.largest_block_bytes && !real.reservable_bytes);
    else if (is_all_reclaimed(ledger) && !driver.has_unusable_memory && !driver.is_lost)
        check_capacity(&real, sums);
}

void check_step(void)
{
    struct sums sums = {0};
    /* Reading the counters takes host memory, which the checks must not lack. */
    faults_are_paused = true;
    model_advance();
    world.steps++;
    calls_watch();
    struct ledger *ledger = device_enter(world.device);
    EXPECT_EQUAL(ledger->now, model.now);
    check_all_contents();
    EACH_BLOCK (block) {
        if (block->is_live) {
            add_block(&sums, block);
            check_block(ledger, &sums, block);
        }
    }
    EACH_LEASE (lease)
        check_lease(ledger, &sums, lease);
    for (size_t i = 0; i < TENANTS; i++)
        check_tenant(ledger, sums.tenants[i], i);
    check_counters(ledger, &sums);

    static uint64_t recounted_at;
    if (device_is_between_jobs() &&
        (world.steps >= recounted_at + STEPS_BETWEEN_RECOUNTS || world.steps < recounted_at)) {
        const char *fault = ledger_check(ledger);
        if (fault)
            fail("ledger_check: %s", fault);
        check_cache_entries(ledger);
        check_lists(ledger, sums.tenants[world.steps % TENANTS], world.steps % TENANTS);
        if (is_all_reclaimed(ledger) && !calls_open_count() && !driver.has_unusable_memory &&
            !driver.is_lost && world.steps % 4 == 0)
            check_descriptors();
        tally(ON_ledger_recounted);
        recounted_at = world.steps;
    }
    /* Not device_leave, whose signal would hide one that the daemon forgot. */
    uv_mutex_unlock(&world.device->lock);
    faults_are_paused = false;
    tally_begin_step();
}
