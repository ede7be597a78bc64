/* The reasons for which the cache may give way, and for which it must. */
#include "tests/sim/cache.h"
#include "tests/sim/driver.h"

/* Why the device's thread is giving pages up, or 0. */
static enum topic shrinks_for;

void cache_evictions_reset(void)
{
    shrinks_for = 0;
}

/* ---- Pages ---- */

/* A reservation or a single block must lack memory beside the cache. One block may then have to
 * look further, since it needs its memory in one place. */
static void check_need(const struct call *call)
{
    struct ledger *ledger = &world.device->ledger;
    uint64_t bytes = order_whole_bytes(&call->order);
    if (bytes && call->order.is_alone && !call->has_evicted && !call->has_shrunk_cache &&
        !call_excuses(call) && !driver.is_lost)
        EXPECT(bytes + ledger->activity.cache_reserved_bytes >
               ledger_whole_bytes(ledger, HEAP_DEVICE));
}

/* The most that can be missing of the headroom and the promises. */
static uint64_t eaten_bytes(void)
{
    uint64_t kept_bytes =
        max_u64(world.headroom_bytes, world.slack_bytes) + world.device->ledger.undrawn_bytes;
    uint64_t taken_bytes = driver.sampled_others_bytes + driver.held_bytes[HEAP_DEVICE] +
                           driver.held_bytes[HEAP_MANAGED];
    return subtract_floor(kept_bytes + taken_bytes, world.device_bytes);
}

WRAP(uint64_t, device_shrink_cache, (struct device * device, uint64_t bytes))
{
    EXPECT(!put_at_work().exists);
    if (bytes && device->running_job) {
        struct call *call = call_of(device->running_job);
        check_need(call);
        call->has_shrunk_cache = true;
        shrinks_for =
            call->is_reserving ? ON_entry_gave_way_to_reservation : ON_entry_gave_way_to_allocation;
    } else if (bytes) {
        if (!faults[FAULT_DRIVER].count)
            EXPECT_WITHIN(bytes, 0, eaten_bytes());
        shrinks_for = ON_entry_gave_way_to_neighbour;
    }
    uint64_t given_bytes = real_device_shrink_cache(device, bytes);
    shrinks_for = 0;
    return given_bytes;
}

/* No tenant's put pushes another below an equal share. */
WRAP(struct interval, cache_give_up_page, (struct ledger * ledger, struct tenant_cache *own))
{
    struct put_at_work put = put_at_work();
    uint64_t own_bytes = own->page_bytes, share_bytes = cache_share_bytes(put.tenant);
    struct interval page = real_cache_give_up_page(ledger, own);
    if (put.exists && own->account->tenant != &model.tenants[put.tenant].real)
        EXPECT_WITHIN(own_bytes - (page.end - page.start), share_bytes, UINT64_MAX);
    return page;
}

/* ---- Entries ---- */

static enum topic reason_to_evict(size_t tenant)
{
    struct put_at_work put = put_at_work();
    bool is_on_device_thread = thread_current() == DEVICE_THREAD;
    if (world.device->ledger.failure[0] || world.device->is_stopping)
        return ON_entry_went_with_device;
    if (put.has_room && (put.tenant == tenant || put.has_spare_room))
        fail("a put has evicted an entry, although there is room for it");
    if (put.exists && put.tenant != tenant) {
        EXPECT(is_on_device_thread);
        return ON_entry_gave_way_to_tenant;
    }
    if (shrinks_for && is_on_device_thread)
        return shrinks_for;
    if (cache_charged_bytes(tenant) + streams_unfinished_bytes(tenant) >
        cache_allowed_bytes(tenant))
        return ON_entry_gave_way_to_quota;
    if (world.has_small_index)
        return ON_entry_gave_way_to_index;
    if (!put.exists)
        fail("an entry of tenant%zu was evicted for no reason", tenant);
    return ON_entry_gave_way_to_put;
}

static void on_entry_evicted(const struct cache_entry *entry)
{
    size_t slot = slot_of_entry(entry);
    if (world.is_restoring) {
        cache_note_evicted_in_restore(slot);
        return;
    }
    tally(reason_to_evict(tenant_of_slot(slot)));
    if (!entry_is_stored(entry)) {
        streams_note_eviction(entry);
        return;
    }
    EXPECT(cache_model.values[slot].serial);
    cache_model.values[slot] = (struct value){0};
    cache_model.evictions++;
    model.has_unseen_ends = true;
}

WRAP(void, entry_evict, (struct ledger * ledger, struct cache_entry *entry))
{
    if (entry_is_alive(entry))
        on_entry_evicted(entry);
    real_entry_evict(ledger, entry);
}

/* ---- What it must do within a second ---- */

void step_settle_cache(void)
{
    run_threads_out();
    struct moment moment = moment_now();
    pass_time(SECOND);
    check_step();
    run_threads_out();
    const struct activity *activity = &world.device->ledger.activity;
    for (size_t tenant = 0; tenant < TENANTS; tenant++)
        EXPECT_WITHIN(cache_charged_bytes(tenant), 0, cache_allowed_bytes(tenant));
    EXPECT_WITHIN(activity->cache_entries * sizeof(struct cache_entry), 0,
                  world.device->config.cache_index_bytes);
    if (activity->cache_reserved_bytes && !excuses_since(moment) && !driver.is_lost)
        EXPECT_WITHIN(driver_free_bytes(), world.headroom_bytes, UINT64_MAX);
}
