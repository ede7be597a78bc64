#include "tests/sim/model.h"

#include <stdio.h>

#include "tests/sim/driver.h"

struct model model;

void model_reset(void)
{
    EXPECT_EQUAL(model.block_count, 0);
    model = (struct model){0};
    for (size_t i = 0; i < TENANTS; i++) {
        struct model_tenant *tenant = &model.tenants[i];
        (void)snprintf(tenant->real.name, sizeof tenant->real.name, "tenant%zu", i);
        tenant->quota_bytes = NO_QUOTA;
        tenant->real.quota_bytes = NO_QUOTA;
        tenant->real.is_configured = true;
    }
}

struct model_lease *model_lease_of(struct caller caller)
{
    EACH_LEASE (lease)
        if (lease->is_live && lease->id == caller.lease_id)
            return caller.is_admin || lease->tenant == caller.tenant ? lease : NULL;
    return NULL;
}

uint64_t model_lease_refusal(struct caller caller)
{
    if (model.has_failed)
        return IS(DEVICE_FAILED);
    return model_lease_of(caller) ? 0 : IS(LEASE_LOST);
}

struct block *model_block(uint64_t id)
{
    EACH_BLOCK (block)
        if (block->id == id && block->is_live)
            return block;
    return NULL;
}

uint64_t model_block_refusal(struct caller caller, uint64_t id, struct block **out)
{
    uint64_t refusal = model_lease_refusal(caller);
    *out = model_block(id);
    if (refusal)
        return refusal;
    return *out && (*out)->holders & bit_of(model_lease_of(caller)) ? 0 : IS(NOT_FOUND);
}

uint32_t model_family(const struct model_lease *lease)
{
    uint32_t family = bit_of(lease);
    EACH_LEASE (child)
        if (child->is_live && child->parent == lease)
            family |= bit_of(child);
    return family;
}

uint64_t model_held_bytes(uint32_t leases)
{
    uint64_t bytes = 0;
    EACH_BLOCK (block)
        if (block->holders & leases)
            bytes += block->rounded_bytes;
    return bytes;
}

uint64_t model_drawing_bytes(const struct model_lease *lease)
{
    uint64_t bytes = 0;
    EACH_BLOCK (block)
        if (block->is_live && block->source == lease)
            bytes += block->rounded_bytes;
    return bytes;
}

uint64_t model_used_bytes(size_t tenant)
{
    uint64_t bytes = 0;
    EACH_LEASE (lease)
        if (lease->is_live && lease->tenant == tenant)
            bytes += lease->reserve_bytes;
    EACH_BLOCK (block)
        if (block->is_live && block->tenant == tenant && !block->source)
            bytes += block->rounded_bytes;
    return bytes;
}

uint64_t model_most_stranded(size_t tenant)
{
    uint64_t bytes = 0;
    EACH_BLOCK (block)
        if (block->is_live && block->tenant == tenant)
            bytes += block->outlived_bytes;
    return bytes;
}

uint64_t model_wrapped_bytes(size_t tenant)
{
    uint64_t bytes = 0;
    EACH_BLOCK (block)
        if (block->is_live && block->tenant == tenant && block->is_wrapped)
            bytes += block->size_bytes;
    return bytes;
}

bool model_is_over_quota(size_t tenant, uint64_t more_bytes)
{
    return more_bytes && model_used_bytes(tenant) + more_bytes > model.tenants[tenant].quota_bytes;
}

bool model_is_over_limit(struct model_lease *lease, uint64_t more_bytes)
{
    for (; lease; lease = lease->parent)
        if (lease->limit_bytes &&
            model_held_bytes(model_family(lease)) + more_bytes > lease->limit_bytes)
            return true;
    return false;
}

bool model_name_is_held(const struct model_name *name)
{
    for (size_t i = 0; i < name->count; i++)
        if (model_block(name->ids[i])->holders)
            return true;
    return false;
}

bool model_name_can_be_evicted(const struct model_name *name)
{
    if (!name || !name->is_evictable)
        return false;
    EACH_BLOCK (block)
        if (block->name == name && (block->holders || block->mappings))
            return false;
    return true;
}

uint64_t model_evictable_bytes(size_t tenant)
{
    uint64_t bytes = 0;
    EACH_BLOCK (block)
        if (block->tenant == tenant && !block->source && model_name_can_be_evicted(block->name))
            bytes += block->rounded_bytes;
    return bytes;
}

void model_use_name(struct model_name *name)
{
    name->deadline = add_ceiling(model.now, name->linger);
    name->used_at = world.steps;
}

void model_add_block(struct block block, int value)
{
    uint64_t size = block.is_wrapped ? block.size_bytes : block.rounded_bytes, active_bytes = 0;
    EACH_BLOCK (other) {
        uint64_t other_size = other->is_wrapped ? other->size_bytes : other->rounded_bytes;
        if (block.address < other->address + other_size && other->address < block.address + size)
            fail("allocations %" PRIu64 " and %" PRIu64 " share memory", block.id, other->id);
        if (other->is_live && other->heap == block.heap)
            active_bytes += other->rounded_bytes;
    }
    EXPECT(!model_block(block.id) && model.block_count < BLOCKS);
    runs_init(&block.contents, size, value);
    check_contents(&block, 0, size, block.address);
    model.blocks[model.block_count] = own_resize(NULL, sizeof block);
    *model.blocks[model.block_count++] = block;

    struct model_heap *heap = &model.heaps[block.heap];
    if (!block.is_wrapped)
        heap->allocs++;
    heap->peak_bytes = max_u64(heap->peak_bytes, active_bytes + block.rounded_bytes);
}

void model_collect(void)
{
    size_t kept = 0;
    EACH_BLOCK (block) {
        if (block->is_live && !block->holders && !block->name && !block->mappings) {
            block->is_live = false;
            if (!block->is_wrapped)
                model.heaps[block->heap].frees++;
            if (block->source)
                block->source->has_freed = true;
            if (block->pins)
                tally(ON_block_freed_in_transfer);
        }
        if (block->is_live || block->pins) {
            model.blocks[kept++] = block;
        } else {
            runs_destroy(&block->contents);
            own_resize(block, 0);
        }
    }
    model.block_count = kept;
}

void model_let_go(struct model_lease *lease, struct block *block)
{
    if (!(block->holders & bit_of(lease)))
        return;
    block->holders &= ~bit_of(lease);
    if (block->name)
        model_use_name(block->name);
    else if (!block->holders && block->mappings)
        tally(ON_block_orphaned);
}

void model_delete_name(struct model_name *name)
{
    EACH_BLOCK (block)
        if (block->name == name)
            block->name = NULL;
    *name = (struct model_name){0};
}

void model_end_lease(struct model_lease *lease)
{
    size_t count = 0;
    EACH_LEASE (child) {
        if (child->is_live && child->parent == lease) {
            tally(ON_child_ended_with_parent);
            model_end_lease(child);
        }
    }
    for (size_t i = 0; i < NAMES; i++) {
        if (model.tenants[lease->tenant].names[i].writer == lease) {
            tally(ON_writer_died);
            model_delete_name(&model.tenants[lease->tenant].names[i]);
        }
    }
    EACH_BLOCK (block) {
        if (block->holders == bit_of(lease))
            count++;
        model_let_go(lease, block);
        if (block->source == lease && (block->holders || block->name || block->mappings))
            tally(ON_block_outlived_reservation);
        if (block->source == lease) {
            block->source = NULL;
            block->outlived_bytes = lease->reserve_bytes;
        }
    }
    if (count > 256)
        tally(ON_large_lease_ended);
    lease->is_live = false;
}

/* The order decides whether a child counts as expired, or ends with its parent. */
static struct model_lease *first_to_expire(void)
{
    struct model_lease *first = NULL;
    EACH_LEASE (lease)
        if (lease->is_live && lease->deadline <= model.now &&
            (!first || lease->deadline < first->deadline ||
             (lease->deadline == first->deadline && lease->id < first->id)))
            first = lease;
    return first;
}

static void expire_name(struct model_name *name)
{
    if (name->exists && !name->writer && !name->is_kept && name->deadline <= model.now &&
        !model_name_is_held(name)) {
        tally(ON_linger_ran_out);
        model.has_unseen_ends = true;
        model_delete_name(name);
    }
}

void model_lose_everything(void)
{
    model.has_failed = true;
    EACH_LEASE (lease)
        if (lease->is_live)
            model_end_lease(lease);
    for (size_t tenant = 0; tenant < TENANTS; tenant++)
        for (size_t i = 0; i < NAMES; i++)
            model_delete_name(&model.tenants[tenant].names[i]);
}

void model_advance(void)
{
    /* The daemon learns of a loss a little after the driver. With no device it has shut down. */
    if (!world.device) {
        model_lose_everything();
    } else if (world.device->ledger.failure[0] && !model.has_failed) {
        EXPECT(driver.is_lost || (world.steps == 0 && faults[FAULT_DRIVER].count));
        tally(ON_device_lost);
        model.has_unseen_ends = true;
        model_lose_everything();
    }
    for (struct model_lease *lease = first_to_expire(); lease; lease = first_to_expire()) {
        model.expired++;
        model.has_unseen_ends = true;
        tally(ON_lease_expired);
        model_end_lease(lease);
    }
    for (size_t tenant = 0; tenant < TENANTS; tenant++)
        for (size_t i = 0; i < NAMES; i++)
            expire_name(&model.tenants[tenant].names[i]);
    model_collect();
}
