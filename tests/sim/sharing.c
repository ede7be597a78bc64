/* The steps that share memory: holds, mappings and names. */
#include <unistd.h>

#include "tests/sim/clients.h"
#include "tests/sim/driver.h"
#include "tests/sim/process.h"

enum { METADATA_BYTES = 8 };

const char *const name_texts[NAMES] = {"weights", "weights2", "cache"};

/* Only the core knows which allocations have needed a hold so far. */
static uint64_t holds_refusal(const struct model_lease *lease)
{
    return model.tenants[lease->tenant].elsewhere.holds ? IS(LIMIT_EXCEEDED) : 0;
}

/* A confined family reaches only its own blocks and its tenant's names. */
static bool can_reach(struct model_lease *lease, const struct block *block)
{
    return !lease->is_confined || block->name || block->source == root_of(lease) ||
           block->holders & model_family(root_of(lease));
}

static uint64_t expect_hold(struct model_lease *lease, const uint64_t *ids, size_t count)
{
    struct block *added[NAME_BLOCKS];
    size_t added_count = 0;
    for (size_t i = 0; i < count; i++) {
        const struct block *block = model_block(ids[i]);
        if (!block || block->tenant != lease->tenant || (!block->holders && !block->name) ||
            !can_reach(lease, block))
            return IS(NOT_FOUND);
    }
    for (size_t i = 0; i < count; i++) {
        struct block *block = model_block(ids[i]);
        if (block->holders & bit_of(lease))
            continue;
        block->holders |= bit_of(lease);
        added[added_count++] = block;
    }
    bool is_over = model_is_over_limit(lease, 0);
    while (added_count)
        added[--added_count]->holders &= ~bit_of(lease);
    return (is_over ? IS(QUOTA_EXCEEDED) : IS(OK)) | holds_refusal(lease);
}

static bool judge_hold(enum topic topic, struct caller caller, gpupool_error *error,
                       const uint64_t *ids, size_t count)
{
    struct model_lease *lease = model_lease_of(caller);
    if (lease && error_is(error, STATUS_QUOTA_EXCEEDED))
        model.tenants[lease->tenant].quota_refusals++;
    if (!answer_now(topic, error,
                    lease ? expect_hold(lease, ids, count) : model_lease_refusal(caller)))
        return false;
    for (size_t i = 0; lease && i < count; i++)
        model_block(ids[i])->holders |= bit_of(lease);
    return true;
}

static gpupool_error *hold(struct ledger *ledger, struct caller caller, const uint64_t *ids,
                           size_t count)
{
    struct allocation *allocations[NAME_BLOCKS];
    struct lease *lease = NULL;
    TRY(lease_require(ledger, scope_of(caller), caller.lease_id, &lease));
    for (size_t i = 0; i < count; i++)
        TRY(allocation_require_holdable(lease, ids[i], &allocations[i]));
    return lease_hold(ledger, lease, allocations, count);
}

void step_hold(void)
{
    struct caller caller = pick_caller();
    uint64_t ids[NAME_BLOCKS];
    size_t count = 1 + below(NAME_BLOCKS);
    for (size_t i = 0; i < count; i++)
        ids[i] = pick_allocation(caller);
    gpupool_error *error = hold(device_enter(world.device), caller, ids, count);
    device_leave(world.device);
    judge_hold(ON_hold, caller, error, ids, count);
}

/* The vault gets it before the journal tells of the mapping. */
static gpupool_error *keep_connection(uint64_t *out_key)
{
    if (!world.has_vault)
        return NULL;
    int connection = descriptor_open(NULL);
    device_leave(world.device);
    gpupool_error *error =
        deposits_put(world.device->config.deposits, DEPOSIT_PLAIN, connection, out_key);
    device_reenter(world.device);
    model_advance();
    if (error)
        close(connection);
    return error;
}

static void close_connection(uint64_t key)
{
    if (key)
        close(deposits_take_back_later(world.device->config.deposits, key));
}

static void close_mapping(struct model_mapping *mapping)
{
    mapping_close(device_enter(world.device), mapping->real);
    device_leave(world.device);
    close_connection(mapping->connection_key);
    mapping->block->mappings--;
    if (mapping->block->name)
        mapping->block->name->used_at = world.steps;
    *mapping = (struct model_mapping){0};
    model_collect();
}

static gpupool_error *run_map(struct job *job)
{
    struct call *call = call_of(job);
    struct caller caller = call->order.caller;
    struct model_mapping *mapping = model.mappings;
    while (mapping < model.mappings + MAPPINGS && mapping->real)
        mapping++;
    call->passing_refusals = IS(CANCELLED);
    if (mapping == model.mappings + MAPPINGS)
        return error_new(STATUS_CANCELLED, "the model is full");

    uint64_t key = 0;
    TRY(keep_connection(&key));
    struct block *block;
    uint64_t refusal = model_block_refusal(caller, call->order.allocation_id, &block);
    if (!refusal && !block->is_mappable)
        refusal = IS(NOT_MAPPABLE);
    if (!refusal)
        refusal = limit_refusal(model.tenants[block->tenant].real.mappings, 1, MAX_MAPPINGS);
    call->passing_refusals = refusal ? refusal : IS(OK);
    struct alloc_range range = {caller.lease_id, call->order.allocation_id,
                                .scope = scope_of(caller)};
    gpupool_error *error = mapping_open(&world.device->ledger, &range, 0, key, &mapping->real);
    if (error) {
        close_connection(key);
        return error;
    }
    EXPECT(!refusal);
    *mapping = (struct model_mapping){mapping->real, block, caller.lease_id, .connection_key = key};
    block->mappings++;

    int descriptor;
    error = device_export(world.device, mapping->real->allocation->dedicated, &descriptor);
    if (!error) {
        EXPECT(descriptor_extent(descriptor) == extent_at(block->address));
        close(descriptor);
    }
    mapping_note_answer(&world.device->ledger, mapping->real);
    mapping->is_ready = true;
    return error;
}

static void on_done(struct job *job, gpupool_error *error)
{
    model_advance();
    call_close(call_of(job), error, call_of(job)->passing_refusals);
}

void step_map(void)
{
    struct order order = {ON_map, .caller = pick_holder()};
    order.allocation_id = pick_held(order.caller);
    EACH_BLOCK (block) {
        if (block->is_mappable && block->holders && one_in(2)) {
            const struct model_lease *lease = &model.leases[__builtin_ctz(block->holders)];
            order.caller = (struct caller){lease->tenant, false, lease->id};
            order.allocation_id = block->id;
        }
    }
    struct call *call = call_open(&order);
    if (call)
        call_submit(call, run_map, on_done);
}

static struct model_mapping *pick_mapping(void)
{
    size_t first = below(MAPPINGS);
    for (size_t i = first; i < first + MAPPINGS; i++)
        if (model.mappings[i % MAPPINGS].is_ready)
            return &model.mappings[i % MAPPINGS];
    return NULL;
}

/* A client writes through its mapping, unknown to the daemon. */
void step_store(void)
{
    struct model_mapping *mapping = pick_mapping();
    if (!mapping)
        return;
    struct block *block = mapping->block;
    uint64_t offset = below(block->rounded_bytes), size = below(block->rounded_bytes - offset);
    int value = (int)below(256);
    memory_store(block->address + offset, size, value);
    runs_set(&block->contents, offset, size, value);
    tally(ON_store);
}

void step_unmap(void)
{
    struct model_mapping *mapping = pick_mapping();
    if (mapping) {
        close_mapping(mapping);
        tally(ON_unmap);
    }
}

void close_mappings(uint64_t lease_id)
{
    for (size_t i = 0; i < MAPPINGS; i++)
        if (model.mappings[i].is_ready && (!lease_id || model.mappings[i].lease_id == lease_id))
            close_mapping(&model.mappings[i]);
}

void close_unanswered_mappings(void)
{
    EACH_MAPPING (mapping)
        if (mapping->real && !mapping->is_ready)
            close_mapping(mapping);
}

void open_name(struct caller caller, size_t index, bool may_create)
{
    struct ledger *ledger = device_enter(world.device);
    struct lease *real = NULL;
    struct name *opened = NULL;
    gpupool_error *error = lease_require(ledger, scope_of(caller), caller.lease_id, &real);
    struct model_lease *lease = model_lease_of(caller);
    struct model_tenant *tenant = &model.tenants[lease ? lease->tenant : caller.tenant];
    uint64_t at_limit = limit_refusal(tenant->real.names, 1, MAX_NAMES);
    if (!error)
        error = name_open(ledger, real, name_texts[index], may_create, &opened);
    EXPECT(error || opened == name_find(real->account, name_texts[index]));
    device_leave(world.device);

    struct model_name *name = &tenant->names[index];
    enum topic topic = may_create ? ON_create_name : ON_open_name;
    if (!lease || (name->exists && !name->writer)) {
        if (judge_hold(lease ? ON_open_name : topic, caller, error, name->ids, name->count))
            model_use_name(name);
    } else if (!may_create || name->exists) {
        answer_now(topic, error, may_create && name->writer == lease ? IS(OK) : IS(NOT_FOUND));
    } else if (answer_now(topic, error, at_limit ? at_limit : IS(OK))) {
        *name = (struct model_name){.exists = true, .writer = lease, .writer_id = lease->id};
    }
}

void step_create_name(void)
{
    struct caller caller = pick_caller();
    open_name(caller, below(NAMES), true);
}

void step_open_name(void)
{
    struct caller caller = pick_caller();
    open_name(caller, below(NAMES), false);
}

static bool is_same_seal(const struct model_name *a, const struct model_name *b)
{
    return a->writer_id == b->writer_id && a->count == b->count &&
           memcmp(a->ids, b->ids, a->count * sizeof *a->ids) == 0 &&
           a->metadata_bytes == b->metadata_bytes &&
           (!a->metadata_bytes || a->metadata_value == b->metadata_value);
}

static uint64_t expect_seal(struct caller caller, size_t index, const struct model_name *wanted)
{
    const struct model_lease *lease = model_lease_of(caller);
    if (!lease)
        return model_lease_refusal(caller);
    const struct model_tenant *tenant = &model.tenants[lease->tenant];
    const struct model_name *name = &tenant->names[index];
    if (name->exists && !name->writer)
        return is_same_seal(name, wanted) ? IS(OK) : IS(SEALED);
    if (name->writer != lease)
        return IS(WRONG_STATE);

    uint64_t refusals = limit_refusal(tenant->real.metadata_bytes, wanted->metadata_bytes,
                                      MAX_TENANT_METADATA_BYTES);
    if (wanted->is_evictable)
        refusals |= limit_refusal(tenant->real.evictable_allocations, wanted->count,
                                  MAX_EVICTABLE_ALLOCATIONS);
    for (size_t i = 0; i < wanted->count; i++) {
        struct block *block;
        uint64_t refusal = model_block_refusal(caller, wanted->ids[i], &block);
        if (refusal)
            refusals |= refusal;
        else if (block->name)
            refusals |= IS(SEALED);
        else if (block->write_pins)
            refusals |= IS(WRONG_STATE);
        for (size_t j = 0; j < i; j++)
            if (wanted->ids[j] == wanted->ids[i])
                refusals |= IS(INVALID_ARGUMENT);
    }
    return (refusals ? refusals : IS(OK)) | holds_refusal(lease);
}

static struct model_name pick_contents(struct caller caller)
{
    struct model_name wanted = {
        .exists = true,
        .is_kept = one_in(8),
        .is_evictable = one_in(2),
        .writer_id = caller.lease_id,
        .linger = (uint64_t[]){0, INT64_MAX, SECOND, 3 * SECOND, 10 * SECOND}[below(5)],
        .count = one_in(2) ? 1 : below(NAME_BLOCKS + 1),
        .metadata_bytes = below(METADATA_BYTES + 1),
        .metadata_value = (uint8_t)below(256),
    };
    for (size_t i = 0; i < wanted.count; i++)
        wanted.ids[i] = pick_held(caller);
    return wanted;
}

static gpupool_error *seal(struct caller caller, size_t index, const struct model_name *wanted)
{
    uint8_t metadata[METADATA_BYTES];
    struct lease *lease = NULL;
    memset(metadata, wanted->metadata_value, sizeof metadata);
    struct ledger *ledger = device_enter(world.device);
    gpupool_error *error = lease_require(ledger, scope_of(caller), caller.lease_id, &lease);
    if (!error)
        error = name_seal(ledger, lease, name_texts[index],
                          &(struct name_contents){wanted->ids, wanted->count, metadata,
                                                  wanted->metadata_bytes, wanted->linger,
                                                  wanted->is_kept, wanted->is_evictable});
    device_leave(world.device);
    return error;
}

void step_seal_name(void)
{
    struct caller caller = pick_caller();
    size_t index = below(NAMES);
    for (size_t i = blunders(4) ? TENANTS * NAMES : 0; i < (size_t)TENANTS * NAMES; i++) {
        const struct model_name *draft = &model.tenants[i / NAMES].names[i % NAMES];
        if (draft->writer && !one_in(4)) {
            caller = (struct caller){i / NAMES, false, draft->writer_id};
            index = i % NAMES;
        }
    }
    const struct model_lease *lease = model_lease_of(caller);
    struct model_name *name = &model.tenants[lease ? lease->tenant : 0].names[index];
    seal_name(caller, index,
              name->exists && !name->writer && one_in(2) ? *name : pick_contents(caller));
}

void seal_name(struct caller caller, size_t index, struct model_name wanted)
{
    const struct model_lease *lease = model_lease_of(caller);
    struct model_name *name = &model.tenants[lease ? lease->tenant : 0].names[index];
    wanted.writer_id = caller.lease_id;
    struct model_name asked = wanted;
    wanted.is_evictable |= lease && lease->is_confined;
    uint64_t allowed = expect_seal(caller, index, &wanted);
    if (!answer_now(ON_seal_name, seal(caller, index, &asked), allowed) || !name->writer)
        return;
    *name = wanted;
    model_use_name(name);
    for (size_t i = 0; i < name->count; i++) {
        model_block(name->ids[i])->name = name;
        model_block(name->ids[i])->is_sealed = true;
    }
}

void delete_name(size_t tenant, size_t index)
{
    static gpupool_error missing = {STATUS_NOT_FOUND, "there is no such name"};
    struct model_name *name = &model.tenants[tenant].names[index];
    struct ledger *ledger = device_enter(world.device);
    struct name *real =
        name_find(account_find(ledger, &model.tenants[tenant].real), name_texts[index]);
    if (real)
        name_delete(ledger, real);
    device_leave(world.device);
    if (answer(ON_delete_name, real ? NULL : &missing, name->exists ? IS(OK) : IS(NOT_FOUND)))
        model_delete_name(name);
}

void step_delete_name(void)
{
    size_t tenant = below(TENANTS);
    delete_name(tenant, below(NAMES));
}
