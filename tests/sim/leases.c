/* The steps that begin, renew and end leases. */
#include "tests/sim/clients.h"
#include "tests/sim/driver.h"

/* Every open call may need a slot. */
enum { MOST_LIVE = LEASES - 6 };

static uint64_t expect_acquire(const struct call *call)
{
    const struct order *order = &call->order;
    const struct model_lease *parent = model_lease_of(order->caller);
    size_t tenant = parent ? parent->tenant : order->caller.tenant;
    if (model.has_failed)
        return IS(DEVICE_FAILED);
    if (order->caller.lease_id && !parent)
        return IS(LEASE_LOST);
    if (parent && parent->parent)
        return IS(INVALID_ARGUMENT);

    uint64_t count = model.tenants[tenant].elsewhere.leases;
    EACH_LEASE (lease)
        if (lease->is_live && lease->tenant == tenant)
            count++;
    uint64_t refusals = limit_refusal(count, 1, MAX_LEASES);
    if (model_is_over_quota(tenant, order->reserve_bytes))
        refusals |= IS(QUOTA_EXCEEDED);
    return refusals ? refusals : IS(OK);
}

static void add_lease(const struct call *call, uint64_t pool_base)
{
    const struct order *order = &call->order;
    struct model_lease *parent = model_lease_of(order->caller);
    size_t slot = below(LEASES);
    EACH_LEASE (lease)
        EXPECT(lease->id != call->ids[0]);
    while (model.leases[slot].is_live)
        slot = (slot + 1) % LEASES;
    model.leases[slot] = (struct model_lease){
        .id = call->ids[0],
        .ttl = order->ttl,
        .deadline = model.now + order->ttl,
        .limit_bytes = order->limit_bytes,
        .created_at = wall_ns(),
        .tenant = parent ? parent->tenant : order->caller.tenant,
        .parent = parent,
        .is_live = true,
        .reserve_bytes = order->reserve_bytes,
        .pool_base = pool_base,
        .is_external = order->topic == ON_reserve_external,
        .is_confined = parent ? parent->is_confined : order->has_token,
        .asked_at = call->moment,
        .others_grown_bytes = call->others_grown_bytes,
    };
    model.granted++;
}

/* What other processes have taken so far can only be of the earlier reservations. */
static void forget_excess_growth(const struct reservation *newest)
{
    uint64_t earlier_bytes = world.device->ledger.guessable_bytes - newest->size_bytes;
    driver.least_others_bytes = max_u64(driver.least_others_bytes,
                                        subtract_floor(driver.sampled_others_bytes, earlier_bytes));
}

static gpupool_error *grant(struct job *job)
{
    struct call *call = call_of(job);
    const struct order *order = &call->order;
    struct lease *lease = NULL;
    /* A guest's id is the start of its token's hash, with the lowest bit set. */
    static uint64_t token[TOKEN_HASH_BYTES / sizeof(uint64_t)];
    token[0] += 2;
    uint8_t token_hash[TOKEN_HASH_BYTES];
    memcpy(token_hash, token, sizeof token_hash);
    struct lease_terms terms = {
        .token_hash = order->has_token ? token_hash : NULL,
        .tenant = order->caller.lease_id ? NULL : &model.tenants[order->caller.tenant].real,
        .scope = scope_of(order->caller),
        .labels = labels_new(&(struct label){"job", "sim"}, 1),
        .ttl = order->ttl,
        .limit_bytes = order->limit_bytes,
        .parent_id = order->caller.lease_id,
        .reserve_bytes = order->reserve_bytes,
        .is_external = order->topic == ON_reserve_external,
    };
    if (!terms.labels)
        return error_no_memory();
    call->is_reserving = order->reserve_bytes > 0;
    calls_watch();
    struct ledger *ledger = &world.device->ledger;
    struct receipt *receipt = NULL;
    gpupool_error *error = receipt_prepare(ledger, &call->key, &receipt);
    if (!error && call->is_reserving)
        error = device_reserve(world.device, terms, &lease);
    else if (!error)
        error = lease_acquire(ledger, &terms, &lease);
    labels_drop(terms.labels);
    if (error) {
        receipt_discard(receipt);
        return error;
    }
    receipt_issue(ledger, receipt, (struct iovec){&lease->id, sizeof lease->id});
    if (terms.is_external)
        forget_excess_growth(lease->reservation);
    call->ids[0] = lease->id;
    call->ids[1] = call->is_reserving ? lease->reservation->pool.base : 0;
    return NULL;
}

static void on_granted(struct job *job, gpupool_error *error)
{
    struct call *call = call_of(job);
    model_advance();
    if (error_is(error, STATUS_OUT_OF_MEMORY))
        model.heaps[HEAP_DEVICE].ooms++;
    if (error_is(error, STATUS_QUOTA_EXCEEDED))
        model.tenants[call->order.caller.tenant].quota_refusals++;
    uint64_t allowed = expect_acquire(call) | call->passing_refusals;
    if (call_close(call, error, allowed | (call->is_reserving ? IS(OUT_OF_MEMORY) : 0)))
        add_lease(call, call->ids[1]);
}

void start_acquire(struct call *call)
{
    size_t count = calls_open_count();
    EACH_LEASE (lease)
        if (lease->is_live)
            count++;
    if (count > LEASES) {
        call->order.promise = 0;
        call_close(call, error_new(STATUS_CANCELLED, "the model is full"), IS(CANCELLED));
    } else if (call->order.reserve_bytes) {
        call_submit(call, grant, on_granted);
    } else {
        device_enter(world.device);
        gpupool_error *error = grant(&call->job.job);
        device_leave(world.device);
        on_granted(&call->job.job, error);
    }
}

static void acquire(struct order order)
{
    size_t count = 0;
    EACH_LEASE (lease)
        if (lease->is_live)
            count++;
    order.ttl = SECOND + below(world.is_scripted ? HOUR : 30 * SECOND);
    order.limit_bytes =
        !order.has_token && blunders(4) ? 1 + below(world.heap_bytes[HEAP_DEVICE] / 3) : 0;
    if (count < MOST_LIVE)
        order_send(&order, start_acquire);
}

void step_acquire(void)
{
    acquire((struct order){ON_acquire, .caller.tenant = below(TENANTS)});
}

void step_acquire_child(void)
{
    acquire((struct order){ON_acquire_child, .caller = pick_caller()});
}

void step_reserve(void)
{
    uint64_t most = world.heap_bytes[HEAP_DEVICE] / (blunders(2) ? 1 : 3);
    acquire((struct order){one_in(3) ? ON_reserve_external : ON_reserve,
                           .caller.tenant = below(TENANTS), .has_token = one_in(4),
                           .reserve_bytes = round_up(1 + below(most), GRANULE)});
}

static void renew(struct caller caller)
{
    struct ledger *ledger = device_enter(world.device);
    struct lease *real = lease_find(ledger, scope_of(caller), caller.lease_id);
    struct model_lease *lease = model_lease_of(caller);
    if (real)
        lease_renew(ledger, real);
    device_leave(world.device);
    static gpupool_error lost = {STATUS_LEASE_LOST, "the lease is lost"};
    if (answer(ON_renew, real ? NULL : &lost, lease ? IS(OK) : IS(LEASE_LOST)) && lease)
        lease->deadline = model.now + lease->ttl;
}

void step_renew(void)
{
    renew(pick_caller());
    EACH_LEASE (lease)
        if (lease->is_live && !lease->is_abandoned && !one_in(4))
            renew((struct caller){lease->tenant, false, lease->id});
}

void step_release(void)
{
    struct caller caller = pick_caller();
    struct ledger *ledger = device_enter(world.device);
    struct lease *real = lease_find(ledger, scope_of(caller), caller.lease_id);
    if (real)
        lease_end(ledger, real);
    device_leave(world.device);
    if (model_lease_of(caller)) {
        model_end_lease(model_lease_of(caller));
        tally(ON_release);
    }
}

void step_revoke(void)
{
    struct caller caller = {ADMIN, true, pick_caller().lease_id};
    struct ledger *ledger = device_enter(world.device);
    struct lease *real = NULL;
    gpupool_error *error = lease_require(ledger, ALL_TENANTS, caller.lease_id, &real);
    if (!error)
        lease_lose(ledger, real, LEASE_REVOKED, error_new(STATUS_LEASE_LOST, "it was revoked"));
    device_leave(world.device);
    uint64_t refusal = model_lease_refusal(caller);
    if (answer_now(ON_revoke, error, refusal ? refusal : IS(OK)))
        model_end_lease(model_lease_of(caller));
}

/* Its calls go on, and its lease runs out. A forked child may keep its mappings. */
void step_client_death(void)
{
    struct model_lease *lease = model_lease_of(pick_caller());
    if (!lease)
        return;
    lease->is_abandoned = true;
    if (!one_in(4))
        close_mappings(lease->id);
    tally(ON_client_died);
}
