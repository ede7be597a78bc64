#include "tests/sim/survivors.h"

#include "tests/sim/cache.h"
#include "tests/sim/driver.h"

/* Figures that the model cannot work out, and that change while nobody looks. A restart brings
 * them back as of the journal's last commit, and time stands still from there. */
static struct {
    uint64_t now, external_baseline_bytes;
    uint64_t extents_created[HEAP_COUNT], peak_reserved_bytes[HEAP_COUNT], pool_hits[HEAP_COUNT];
} committed;

static uint64_t needed_bytes[HEAP_COUNT];
static bool has_refusals;

static void note_commit(const struct ledger *ledger, uint64_t now)
{
    committed.now = now;
    committed.external_baseline_bytes = ledger->external_baseline_bytes;
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        const struct heap *heap = &ledger->heaps[kind];
        committed.extents_created[kind] = heap->extents_created;
        committed.peak_reserved_bytes[kind] = heap->peak_reserved_bytes;
        committed.pool_hits[kind] = heap->pool_hits;
    }
    model.has_unseen_ends = false;
}

WRAP(void, journal_commit, (struct journal * journal, const struct summary *summary))
{
    real_journal_commit(journal, summary);
    if (world.device)
        note_commit(&world.device->ledger, model.now);
}

/* ---- The crash ---- */

static bool is_dedicated(const struct block *block)
{
    return block->is_mappable || block->is_wrapped;
}

static bool lies_in(const struct block *block, struct interval where)
{
    uint64_t size = block->is_wrapped ? block->size_bytes : block->rounded_bytes;
    return block->address < where.end && where.start < block->address + size;
}

static bool has_earlier_block(const struct extent *extent, const struct block *block)
{
    EACH_BLOCK (other) {
        if (other == block)
            break;
        if (lies_in(other, extent->served_at))
            return true;
    }
    return false;
}

static void add_up_needs(void)
{
    memset(needed_bytes, 0, sizeof needed_bytes);
    EACH_LEASE (lease)
        if (lease->is_live)
            needed_bytes[HEAP_DEVICE] += lease->reserve_bytes;
    EACH_BLOCK (block) {
        if (block->source || block->is_lost)
            continue;
        for (uint64_t at = block->address; at < block->address + block->rounded_bytes;) {
            const struct extent *extent = extent_at(at);
            if (!has_earlier_block(extent, block))
                needed_bytes[block->heap] += extent->size;
            at = extent->served_at.end;
        }
    }
}

void survivors_before_crash(void)
{
    /* The model has ended those leases and names already, so a caller sees that first. */
    if (model.has_unseen_ends) {
        device_enter(world.device);
        device_leave(world.device);
    }
    memory_note_addresses();
    cache_before_crash();
    EACH_BLOCK (block) {
        block->pins = 0;
        block->write_pins = 0;
        block->is_lost =
            model.has_failed || (!is_dedicated(block) && !driver.backend.can_keep[block->heap]);
    }
    model_collect();
    add_up_needs();
    calls_cut_off(committed.now);
    for (size_t i = 0; i < (size_t)TENANTS * NAMES; i++) {
        struct model_name *name = &model.tenants[i / NAMES].names[i % NAMES];
        name->deadline = subtract_floor(name->deadline, committed.now);
    }
}

/* ---- Losses ---- */

void survivors_lose_memory(struct interval served_at)
{
    EACH_BLOCK (block)
        if (lies_in(block, served_at))
            block->is_lost = true;
    cache_lose_memory(served_at);
}

void survivors_lose_connection(uint64_t key)
{
    EACH_MAPPING (mapping)
        if (mapping->real && mapping->connection_key == key)
            mapping->is_lost = true;
}

void survivors_forget_refusals(void)
{
    has_refusals = false;
    EACH_BLOCK (block)
        block->is_refused = false;
    cache_forget_restore();
}

void survivors_note_refusal(struct interval served_at)
{
    has_refusals = true;
    EACH_BLOCK (block)
        if (lies_in(block, served_at))
            block->is_refused = true;
    cache_note_refused_import(served_at);
}

bool survivors_lose_refused(void)
{
    EACH_BLOCK (block) {
        if (block->is_refused) {
            block->is_lost = true;
            tally(ON_lost_to_refused_import);
        }
    }
    return cache_commit_losses() || has_refusals;
}

uint64_t survivors_needed_bytes(enum heap_kind heap)
{
    return needed_bytes[heap];
}

static void end_lost_mappings(void)
{
    EACH_MAPPING (mapping) {
        if (!mapping->real || (!mapping->is_lost && !mapping->block->is_lost))
            continue;
        tally(mapping->block->is_lost ? ON_mapping_lost_memory : ON_mapping_lost_connection);
        mapping->block->mappings--;
        *mapping = (struct model_mapping){0};
    }
}

static void end_owners_of(struct block *block)
{
    if (block->name) {
        model_delete_name(block->name);
        tally(ON_name_lost);
    }
    EACH_LEASE (lease) {
        if (!(block->holders & bit_of(lease)))
            continue;
        if (is_dedicated(block) || driver.backend.can_keep[block->heap])
            tally(ON_lease_lost_descriptor);
        else
            tally(ON_lease_lost_heap);
        model_end_lease(lease);
    }
}

/* ---- The restore ---- */

static void adopt_lease(struct ledger *ledger, struct model_lease *lease)
{
    const struct lease *real = lease_find(ledger, ALL_TENANTS, lease->id);
    if (!real)
        fail("lease %" PRIu64 " did not outlast the restart", lease->id);
    EXPECT_EQUAL(real->ttl, lease->ttl);
    EXPECT_EQUAL(real->limit_bytes, lease->limit_bytes);
    EXPECT_EQUAL(real->created_at, lease->created_at);
    EXPECT_EQUAL(real->parent ? real->parent->id : 0, lease->parent ? lease->parent->id : 0);
    EXPECT_EQUAL(lease_reserve_bytes(real), lease->reserve_bytes);
    EXPECT_EQUAL(lease_is_confined(real), lease->is_confined);
    EXPECT(real->labels->count == 1 && strcmp(labels_get(real->labels, "job"), "sim") == 0);
    lease->deadline = model.now + lease->ttl;
    if (lease->reserve_bytes) {
        EXPECT_EQUAL(real->reservation->is_external, lease->is_external);
        lease->pool_base = real->reservation->pool.base;
        tally(ON_reservation_restored);
    }
}

/* Its address is new. The next check_step compares the bytes there. */
static void adopt_block(struct ledger *ledger, struct block *block)
{
    const struct allocation *real =
        allocation_after(ledger, tenant_scope(&model.tenants[block->tenant].real), block->id - 1);
    if (!real || real->id != block->id)
        fail("allocation %" PRIu64 " did not outlast the restart", block->id);
    const struct allocation_spec *spec = &real->spec;
    EXPECT(spec->size_bytes == block->size_bytes && spec->alignment == block->alignment);
    EXPECT(spec->heap == block->heap && strcmp(spec->label, "label") == 0);
    EXPECT(spec->is_mappable == block->is_mappable && spec->is_wrapped == block->is_wrapped);
    EXPECT(origins_match(real->origin, block->origin));
    block->address = allocation_address(ledger, real);
    EXPECT_EQUAL(block->address % block->alignment, 0);
    if (block->is_wrapped)
        tally(ON_wrapped_block_restored);
    if (block->outlived_bytes)
        tally(ON_stranded_block_restored);
    if (world.is_host && !is_dedicated(block))
        tally(ON_host_block_restored);
}

static void adopt_mappings(struct ledger *ledger)
{
    size_t count = 0;
    struct mapping *real;
    LIST_FOREACH (real, &ledger->mappings, in_ledger)
        count++;
    EACH_MAPPING (mapping) {
        if (!mapping->real)
            continue;
        LIST_FOREACH (real, &ledger->mappings, in_ledger)
            if (real->connection_key == mapping->connection_key)
                break;
        EXPECT(real && real->allocation->id == mapping->block->id);
        EXPECT(real->lease_id == mapping->lease_id && real->is_answered == mapping->is_ready);
        mapping->real = real;
        count--;
        tally(mapping->is_ready ? ON_mapping_restored : ON_unanswered_mapping_restored);
    }
    EXPECT_EQUAL(count, 0);
}

static const struct name *real_name(struct ledger *ledger, size_t index)
{
    struct tenant_account *account = account_find(ledger, &model.tenants[index / NAMES].real);
    const struct name *real = name_find(account, name_texts[index % NAMES]);
    if (!real)
        fail("the name \"%s\" did not outlast the restart", name_texts[index % NAMES]);
    return real;
}

static void check_sealed_name(struct ledger *ledger, size_t index)
{
    const struct model_name *name = &model.tenants[index / NAMES].names[index % NAMES];
    const struct name *real = real_name(ledger, index);
    EXPECT(real->linger == name->linger && real->is_kept == name->is_kept);
    if (real->is_lingering)
        tally(ON_linger_restored);
    for (size_t i = 0; name->is_evictable && i < (size_t)TENANTS * NAMES; i++) {
        const struct model_name *newer = &model.tenants[i / NAMES].names[i % NAMES];
        if (newer->is_evictable && newer->used_at > name->used_at) {
            EXPECT(real_name(ledger, i)->evictable.last_use > real->evictable.last_use);
            tally(ON_eviction_order_restored);
        }
    }
}

static void adopt_counters(const struct ledger *ledger)
{
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        const struct heap *heap = &ledger->heaps[kind];
        EXPECT_EQUAL(heap->extents_created, committed.extents_created[kind]);
        EXPECT_EQUAL(heap->peak_reserved_bytes, committed.peak_reserved_bytes[kind]);
        EXPECT_EQUAL(heap->pool_hits, committed.pool_hits[kind]);
        driver.created[kind] = heap->extents_created;
    }
    EXPECT_WITHIN(
        ledger->external_baseline_bytes, committed.external_baseline_bytes,
        max_u64(committed.external_baseline_bytes, world.device_bytes - driver.others_bytes));
    driver.least_others_bytes = world.device_bytes - ledger->external_baseline_bytes;
}

/* A device that fails during its restore need keep nothing, not even its counters. One that fails
 * just after it still has its mappings. */
static void adopt_failure(struct ledger *ledger)
{
    EACH_MAPPING (mapping)
        mapping->is_lost |= LIST_EMPTY(&ledger->mappings);
    end_lost_mappings();
    model_lose_everything();
    model_collect();
    EACH_BLOCK (block)
        adopt_block(ledger, block);
    adopt_mappings(ledger);
    calls_forget_answers();
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        const struct heap *heap = &ledger->heaps[kind];
        uint64_t allocs = heap->pool_hits + heap->pool_misses;
        model.heaps[kind] = (struct model_heap){.allocs = allocs,
                                                .frees = allocs - heap->usage.count,
                                                .ooms = heap->num_oom,
                                                .peak_bytes = heap->peak_active_bytes};
        driver.created[kind] = heap->extents_created;
    }
    model.forgotten_refusals = 0;
    for (struct model_tenant *tenant = model.tenants; tenant < model.tenants + TENANTS; tenant++) {
        const struct tenant_account *account = account_find(ledger, &tenant->real);
        tenant->quota_refusals = account ? account->num_quota_refusals : 0;
        model.forgotten_refusals += tenant->quota_refusals;
    }
    model.forgotten_refusals -= ledger->activity.num_quota_refusals;
    model.granted = ledger->activity.leases_granted;
    model.expired = ledger->activity.leases_expired;
    model.writes = ledger->activity.host_to_device_transfers;
    model.reads = ledger->activity.device_to_host_transfers;
    model.moved_bytes = ledger->activity.total_transferred_bytes;
    model.moving_time = ledger->activity.transfer_nanoseconds;
    model.evictions = ledger->activity.num_evictions;
    model.evicted_bytes = ledger->activity.evicted_bytes;
    tally(ON_device_lost_in_restore);
}

static void adopt_all(struct ledger *ledger, uint64_t began_at)
{
    if (model.has_failed)
        tally(world.is_host ? ON_failed_host_restarted : ON_failed_gpu_restarted);
    model.has_failed = false;

    uint64_t serves_at = model.now;
    model.now = began_at;
    for (size_t i = 0; i < (size_t)TENANTS * NAMES; i++)
        model.tenants[i / NAMES].names[i % NAMES].deadline += began_at;
    end_lost_mappings();
    EACH_BLOCK (block)
        if (block->is_lost)
            end_owners_of(block);
    model_collect();
    model.now = serves_at;

    EACH_LEASE (lease)
        if (lease->is_live)
            adopt_lease(ledger, lease);
    EACH_BLOCK (block)
        adopt_block(ledger, block);
    adopt_mappings(ledger);
    for (size_t i = 0; i < (size_t)TENANTS * NAMES; i++) {
        const struct model_name *name = &model.tenants[i / NAMES].names[i % NAMES];
        if (name->exists && !name->writer)
            check_sealed_name(ledger, i);
    }
    adopt_counters(ledger);
    calls_resume(began_at);
}

void survivors_after_restore(uint64_t began_at)
{
    struct ledger *ledger = &world.device->ledger;
    EXPECT(!ledger->failure[0] || driver.is_lost);
    if (ledger->failure[0])
        adopt_failure(ledger);
    else
        adopt_all(ledger, began_at);
    cache_after_restore(ledger);
    note_commit(ledger, began_at);
}
