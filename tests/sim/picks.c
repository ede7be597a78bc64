/* Chooses the arguments of calls. */
#include "tests/sim/clients.h"

static struct caller pick_among(uint32_t wanted)
{
    size_t first = below(LEASES);
    const struct model_lease *lease = &model.leases[first];
    for (size_t i = blunders(24) ? LEASES : 0; i < LEASES; i++) {
        lease = &model.leases[(first + i) % LEASES];
        if (lease->is_live && !lease->is_abandoned && wanted & bit_of(lease))
            break;
    }
    size_t tenant = blunders(16) ? below(TENANTS) : lease->tenant;
    return (struct caller){tenant, tenant == ADMIN && one_in(2), lease->id ? lease->id : 1};
}

struct caller pick_caller(void)
{
    return pick_among(UINT32_MAX);
}

struct caller pick_holder(void)
{
    uint32_t holders = 0;
    EACH_BLOCK (block)
        holders |= block->holders;
    return pick_among(holders ? holders : UINT32_MAX);
}

static uint64_t pick_block(uint32_t holders, size_t tenant)
{
    size_t first = below(model.block_count);
    bool takes_any = blunders(20);
    for (size_t i = 0; i < model.block_count; i++) {
        const struct block *block = model.blocks[(first + i) % model.block_count];
        if (takes_any || block->holders & holders || block->tenant == tenant)
            return block->id;
    }
    return 1;
}

uint64_t pick_held(struct caller caller)
{
    const struct model_lease *lease = model_lease_of(caller);
    return pick_block(lease ? bit_of(lease) : UINT32_MAX, TENANTS);
}

uint64_t pick_allocation(struct caller caller)
{
    return pick_block(0, caller.tenant);
}

uint64_t pick_size(uint64_t total_bytes)
{
    if (blunders(100))
        return one_in(2) ? MAX_SIZE_BYTES / ORDER_SPECS : total_bytes + 1;
    switch (below(5)) {
    case 0:
        return 1 + below(4 * KIB);
    case 1:
        return 1 + below(MIB);
    case 2:
        /* Around the sizes at which the pool changes its ways. */
        return (MIB << below(4)) + (uint64_t[]){0, 0, 1, -UINT64_C(256)}[below(4)];
    case 3:
        return 1 + below(6 * MIB);
    default:
        return 1 + below(total_bytes / 4);
    }
}

uint64_t limit_refusal(uint64_t count, uint64_t amount, uint64_t limit)
{
    return count + amount > limit ? IS(LIMIT_EXCEEDED) : 0;
}
