/* The steps that allocate and free. */
#include <unistd.h>

#include "tests/sim/clients.h"
#include "tests/sim/driver.h"

/* Of a reservation, this much may be lost between many blocks. */
#define RESERVATION_MARGIN (16 * MIB)

static const struct allocation_spec *item_of(const struct order *order, size_t index)
{
    return &order->specs[index % ORDER_SPECS];
}

static uint64_t rounded_bytes(const struct allocation_spec *spec)
{
    uint64_t unit = spec->is_mappable ? GRANULE : 256;
    return spec->is_wrapped ? 0 : (spec->size_bytes + unit - 1) / unit * unit;
}

static uint64_t order_bytes(const struct order *order)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < order->count; i++)
        bytes += rounded_bytes(item_of(order, i));
    return bytes;
}

static bool is_plain_on_device(const struct order *order)
{
    for (size_t i = 0; i < order->count; i++) {
        const struct allocation_spec *spec = item_of(order, i);
        if (spec->heap != HEAP_DEVICE || spec->is_wrapped || spec->alignment > 256)
            return false;
    }
    return true;
}

/* Other processes may use the headroom, but what they take counts against an external one. */
static bool is_disturbed(const struct model_lease *owner)
{
    uint64_t taken_bytes = driver.others_grown_bytes - owner->others_grown_bytes;
    return excuses_since(owner->asked_at) || driver.is_lost ||
           taken_bytes > subtract_floor(world.headroom_bytes, world.slack_bytes) ||
           (owner->is_external && driver.others_grown_bytes);
}

/* The promise, if any, by which all of the order must fit in the lease's reservation. */
static enum topic reservation_promise(const struct order *order, struct model_lease *lease)
{
    const struct model_lease *owner = root_of(lease);
    if (!owner->reserve_bytes || owner->has_freed || is_disturbed(owner) ||
        !is_plain_on_device(order))
        return 0;
    uint64_t drawing_bytes = model_drawing_bytes(owner), bytes = order_bytes(order);
    if (drawing_bytes + bytes + RESERVATION_MARGIN <= owner->reserve_bytes)
        return ON_kept_many_in_reservation;
    if (!drawing_bytes && order->count == 1 && bytes <= owner->reserve_bytes)
        return ON_kept_whole_reservation;
    return 0;
}

static uint64_t limit_refusals(const struct order *order, const struct model_lease *lease)
{
    const struct model_tenant *tenant = &model.tenants[lease->tenant];
    uint64_t refusals = limit_refusal(tenant->real.allocations, order->count, MAX_ALLOCATIONS);
    /* Dedicated memory that is not yet released counts too, and the model cannot tell how much. */
    if (order->topic != ON_allocate &&
        (tenant->elsewhere.dedicated_count || tenant->elsewhere.holds))
        refusals |= IS(LIMIT_EXCEEDED);
    return refusals;
}

/* Which blocks draw on a reservation is the pool's choice, so add_blocks checks the quota. */
static uint64_t expect_allocate(const struct order *order)
{
    struct model_lease *lease = model_lease_of(order->caller);
    uint64_t refusals = model_lease_refusal(order->caller), bytes = order_bytes(order);
    if (refusals)
        return refusals;
    for (size_t i = 0; i < order->count; i++) {
        const struct allocation_spec *spec = item_of(order, i);
        if (lease->is_confined && (spec->heap != HEAP_DEVICE || spec->is_wrapped))
            refusals |= IS(PERMISSION_DENIED);
        else if (!world.heap_bytes[spec->heap])
            refusals |= IS(NO_SUCH_HEAP);
        else if ((spec->is_mappable || spec->is_wrapped) && !world.can_map[spec->heap])
            refusals |= IS(NOT_MAPPABLE);
    }
    if (refusals)
        return refusals;

    if (model_is_over_limit(lease, bytes))
        refusals |= IS(QUOTA_EXCEEDED);
    if (order->topic == ON_wrap)
        refusals |= limit_refusal(model_wrapped_bytes(lease->tenant), order->specs[0].size_bytes,
                                  min_u64(model.tenants[lease->tenant].quota_bytes, TIB));
    uint64_t allowed = (refusals ? refusals : IS(OK)) | limit_refusals(order, lease);
    if (order->topic == ON_wrap || reservation_promise(order, lease))
        return allowed;
    if (lease->is_confined || model_is_over_quota(lease->tenant, bytes))
        allowed |= IS(QUOTA_EXCEEDED);
    return allowed | IS(OUT_OF_MEMORY);
}

uint64_t allocate_refusals(const struct order *order)
{
    return expect_allocate(order) & (IS(QUOTA_EXCEEDED) | IS(LIMIT_EXCEEDED));
}

static struct block describe(const struct call *call, struct model_lease *lease, size_t index)
{
    struct ledger *ledger = &world.device->ledger;
    const struct allocation_spec *spec = item_of(&call->order, index);
    const struct allocation *real =
        allocation_find(lease_find(ledger, ALL_TENANTS, lease->id), call->ids[index]);
    EXPECT(real && real->spec.size_bytes == spec->size_bytes);
    EXPECT(!real->reservation ||
           (root_of(lease)->reserve_bytes && spec->heap == HEAP_DEVICE && !spec->is_wrapped));
    struct block block = {
        .id = real->id,
        .address = allocation_address(ledger, real),
        .size_bytes = spec->size_bytes,
        .rounded_bytes = rounded_bytes(spec),
        .alignment = spec->alignment,
        .origin = call->origin,
        .tenant = lease->tenant,
        .heap = spec->heap,
        .is_mappable = spec->is_mappable,
        .is_wrapped = spec->is_wrapped,
        .is_live = true,
        .holders = bit_of(lease),
        .source = real->reservation ? root_of(lease) : NULL,
    };
    EXPECT_EQUAL(block.address % spec->alignment, 0);
    if (!spec->is_mappable && !spec->is_wrapped)
        EXPECT_EQUAL(round_down(block.address, TIB),
                     block.source ? block.source->pool_base : driver.pool_bases[block.heap]);
    return block;
}

static void add_blocks(const struct call *call, struct model_lease *lease)
{
    const struct order *order = &call->order;
    enum topic promise = reservation_promise(order, lease);
    bool is_hit = thread_current() == CLIENTS || call->memory_calls == driver.memory_calls;
    uint64_t charged_bytes = 0;
    for (size_t i = 0; i < order->count; i++) {
        struct block block = describe(call, lease, i);
        model_add_block(block, block.is_wrapped ? order->wrapped_value : 0);
        if (is_hit && !block.is_wrapped)
            model.heaps[block.heap].sure_hits++;
        if (block.is_mappable)
            model.heaps[block.heap].sure_misses++;
        if (!block.source)
            charged_bytes += block.rounded_bytes;
        if (promise && !block.source)
            fail("a block that its reservation had promised to hold was placed outside it");
        if (lease->is_confined) {
            EXPECT(block.source);
            tally(ON_block_confined);
        }
        if (!block.source && block.heap == HEAP_DEVICE && root_of(lease)->reserve_bytes)
            tally(ON_block_spilled);
        /* The gaps before aligned blocks are not part of the promise. */
        if (block.source && item_of(order, i)->alignment > 256)
            root_of(lease)->has_freed = true;
    }
    if (promise)
        tally(promise);
    if (charged_bytes)
        EXPECT_WITHIN(model_used_bytes(lease->tenant), 0, model.tenants[lease->tenant].quota_bytes);
}

static void on_allocated(struct job *job, gpupool_error *error)
{
    struct call *call = call_of(job);
    model_advance();
    struct model_lease *lease = model_lease_of(call->order.caller);
    if (error_is(error, STATUS_OUT_OF_MEMORY))
        model.heaps[call->job.batch.short_heap].ooms++;
    if (lease && error_is(error, STATUS_QUOTA_EXCEEDED))
        model.tenants[lease->tenant].quota_refusals++;
    alloc_batch_destroy(&call->job.batch);
    if (call->order.topic == ON_wrap)
        close(call->job.descriptor);
    if (call_close(call, error, expect_allocate(&call->order) | call->passing_refusals) && lease)
        add_blocks(call, lease);
}

void start_allocate(struct call *call)
{
    const struct order *order = &call->order;
    struct allocation_spec specs[FLOOD_BLOCKS];
    for (size_t i = 0; i < order->count; i++)
        specs[i] = *item_of(order, i);
    call->job.job.done = on_allocated;
    call->job.ids = call->ids;
    if (order->topic == ON_wrap)
        call->job.descriptor = driver_share_client_memory(
            order->specs[0].heap, order->specs[0].size_bytes, order->wrapped_value);
    gpupool_error *error = alloc_batch_init(&call->job.batch, scope_of(order->caller),
                                            order->caller.lease_id, specs, order->count);
    call->origin = (struct origin){order->caller.lease_id, world.steps};
    call->job.batch.origin = call->origin;
    call->job.batch.call = call->key;
    if (error)
        on_allocated(&call->job.job, error);
    else
        device_allocate(&call->job);
}

struct allocation_spec spec_of(enum heap_kind heap, uint64_t size_bytes, bool is_mappable)
{
    return (struct allocation_spec){size_bytes, 256, 0, heap, is_mappable, false, "label", ""};
}

static struct allocation_spec pick_spec(bool is_mappable)
{
    enum heap_kind heap = one_in(4) ? (enum heap_kind)below(HEAP_COUNT) : HEAP_DEVICE;
    struct allocation_spec spec = spec_of(heap, pick_size(world.heap_bytes[heap]), is_mappable);
    if (one_in(10))
        spec.alignment <<= below(14);
    return spec;
}

static void send_or_make_room(const struct order *order)
{
    if (model.block_count < world.most_blocks)
        order_send(order, start_allocate);
    else if (model.block_count > FLOOD_BLOCKS * 2 / 3)
        step_release();
    else
        step_free();
}

static void allocate(enum topic topic)
{
    struct order order = {topic, pick_caller(), .count = one_in(4) ? 1 + below(ORDER_SPECS) : 1};
    for (size_t i = 0; i < ORDER_SPECS; i++)
        order.specs[i] = pick_spec(topic == ON_allocate_mappable && (i == 0 || one_in(2)));
    if (topic == ON_allocate && world.has_floods && !calls_open_count() && one_in(50)) {
        order.count = FLOOD_BLOCKS;
        for (size_t i = 0; i < ORDER_SPECS; i++)
            order.specs[i] = spec_of(HEAP_DEVICE, 1 + below(32 * KIB), false);
    }
    send_or_make_room(&order);
}

void step_allocate(void)
{
    allocate(ON_allocate);
}

void step_allocate_mappable(void)
{
    allocate(ON_allocate_mappable);
}

/* False if no reservation has any of its promise left. */
static bool draw_on_promise(void)
{
    size_t first = below(LEASES);
    for (size_t i = first; i < first + LEASES; i++) {
        struct model_lease *lease = &model.leases[i % LEASES], *owner = root_of(lease);
        if (!lease->is_live || !owner->reserve_bytes || owner->has_freed ||
            model_is_over_limit(lease, MIB))
            continue;
        uint64_t drawing_bytes = model_drawing_bytes(owner);
        uint64_t left = subtract_floor(owner->reserve_bytes, drawing_bytes + RESERVATION_MARGIN);
        uint64_t size;
        if (!drawing_bytes && one_in(4))
            size = owner->reserve_bytes;
        else if (one_in(8))
            size = left;
        else
            size = min_u64(left, pick_size(left));
        if (size == 0)
            continue;
        bool is_mappable = one_in(4);
        send_or_make_room(&(struct order){is_mappable ? ON_allocate_mappable : ON_allocate,
                                          {lease->tenant, false, lease->id},
                                          .specs = {spec_of(HEAP_DEVICE, size, is_mappable)},
                                          .count = 1});
        return true;
    }
    return false;
}

/* At times it takes a reservation's promise to the edge, before anyone can free a block. */
void step_use_reservation(void)
{
    uint64_t more = blunders(8) ? 40 : 0;
    if (more) {
        step_reserve();
        check_step();
        run_threads_out();
    }
    for (; draw_on_promise() && more > 0; more--) {
        check_step();
        if (!one_in(3))
            run_threads_out();
    }
}

void step_wrap(void)
{
    struct order order = {ON_wrap, pick_caller(), .specs = {pick_spec(false)}, .count = 1,
                          .wrapped_value = (int)below(256)};
    order.specs[0].is_wrapped = true;
    send_or_make_room(&order);
}

void free_newest_block(struct model_lease *lease)
{
    struct block *block = model.blocks[model.block_count - 1];
    device_free(world.device, ALL_TENANTS, lease->id, &block->id, 1);
    model_let_go(lease, block);
}

void step_free(void)
{
    struct caller caller = pick_holder();
    struct model_lease *lease = model_lease_of(caller);
    uint64_t ids[3];
    size_t count = one_in(4) ? 1 + below(COUNT_OF(ids)) : 1;
    for (size_t i = 0; i < count; i++)
        ids[i] = pick_held(caller);
    device_free(world.device, scope_of(caller), caller.lease_id, ids, count);
    for (size_t i = 0; lease && i < count; i++) {
        struct block *block = model_block(ids[i]);
        if (block && block->holders & bit_of(lease)) {
            model_let_go(lease, block);
            tally(ON_free);
        }
    }
}
