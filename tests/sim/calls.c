/* Calls that are under way, and their request ids. */
#include <stdlib.h>

#include "tests/sim/clients.h"
#include "tests/sim/driver.h"

enum { CALLS = 6, REQUEST_IDS = 4 };

/* What the server should remember under one request id. All tenants use the same few. */
struct memo {
    struct order order;
    void (*start)(struct call *);
    uint64_t fingerprint; /* 0 if it was never used. */
    struct dedup_entry *open;
    uint64_t finished_at, first_id;
    enum status status;
};

static struct call calls[CALLS];
static struct memo memos[TENANTS][REQUEST_IDS];

void calls_reset(void)
{
    EXPECT_EQUAL(calls_open_count(), 0);
    memset(memos, 0, sizeof memos);
}

size_t calls_open_count(void)
{
    size_t count = 0;
    for (size_t i = 0; i < CALLS; i++)
        if (calls[i].is_open)
            count++;
    return count;
}

bool calls_are_reserving(void)
{
    for (size_t i = 0; i < CALLS; i++)
        if (calls[i].is_open && calls[i].is_reserving)
            return true;
    return false;
}

/* A reservation is answered a while after it is refused, once its addresses are given back. So is
 * a batch whose dry run asks whether evicting would help. */
void calls_watch(void)
{
    for (struct call *call = calls; call < calls + CALLS; call++) {
        if (call->is_open && call->order.count && ledger_has_evictables(&world.device->ledger))
            call->passing_refusals |= allocate_refusals(&call->order);
        if (!call->is_open || !call->is_reserving)
            continue;
        size_t tenant = call->order.caller.tenant;
        call->passing_refusals |= limit_refusal(model.tenants[tenant].real.leases, 1, MAX_LEASES);
        if (model_is_over_quota(tenant, call->order.reserve_bytes + model_most_stranded(tenant)))
            call->passing_refusals |= IS(QUOTA_EXCEEDED);
    }
}

struct call *call_open(const struct order *order)
{
    for (struct call *call = calls; call < calls + CALLS; call++) {
        if (!call->is_open) {
            *call = (struct call){.job.device = world.device,
                                  .order = *order,
                                  .is_open = true,
                                  .moment = moment_now(),
                                  .others_grown_bytes = driver.others_grown_bytes,
                                  .memory_calls = driver.memory_calls};
            return call;
        }
    }
    return NULL;
}

void call_submit(struct call *call, gpupool_error *(*run)(struct job *),
                 void (*done)(struct job *, gpupool_error *))
{
    call->job.job = (struct job){.run = run, .done = done};
    call->job.job.in_queue.tenant = &model.tenants[call->order.caller.tenant].real;
    device_submit(world.device, &call->job.job);
}

uint64_t call_excuses(const struct call *call)
{
    return excuses_since(call->moment) | (model.has_failed ? IS(DEVICE_FAILED) : 0);
}

static void remember(struct memo *memo, const gpupool_error *error, uint64_t first_id)
{
    uint64_t *reply = NULL;
    gpupool_error *kept = NULL;
    if (error) {
        kept = error_copy(error);
    } else {
        reply = malloc(sizeof *reply);
        if (reply)
            *reply = first_id;
        else
            kept = error_no_memory();
    }
    memo->status = kept ? kept->status : STATUS_OK;
    memo->first_id = first_id;
    memo->finished_at = model.now;
    dedup_table_finish(&model.tenants[memo->order.caller.tenant].real.dedup_table, memo->open, kept,
                       reply, reply ? sizeof *reply : 0, model.now);
    memo->open = NULL;
}

bool call_close(struct call *call, gpupool_error *error, uint64_t allowed)
{
    if (call->order.promise && !excuses_since(call->moment) && !driver.is_lost) {
        if (error)
            fail("a promise was broken: %s", error->message);
        tally(call->order.promise);
    }
    if (call->order.must_fail && !error)
        fail("more was granted than the counters had offered");
    if (call->order.is_alone && error && !call_excuses(call) && !driver.is_lost) {
        if (call->has_evicted)
            fail("a name was evicted in vain: %s", error->message);
        if (ledger_has_evictables(&world.device->ledger))
            tally(ON_refused_without_evicting);
    }
    if (call->memo)
        remember(call->memo, error, call->ids[0]);
    call->is_open = false;
    device_note_job_done();
    return answer(call->order.topic, error, allowed | call_excuses(call));
}

static void check_duplicate(const struct memo *memo, const struct dedup_entry *request)
{
    EXPECT_EQUAL(request->finished, !memo->open);
    if (memo->open) {
        tally(ON_request_joined);
        return;
    }
    EXPECT_EQUAL(request->error ? request->error->status : STATUS_OK, memo->status);
    if (!request->error)
        EXPECT_EQUAL(*(const uint64_t *)request->reply, memo->first_id);
}

static void send_once(struct memo wanted, size_t index)
{
    size_t tenant = wanted.order.caller.tenant;
    struct memo *memo = &memos[tenant][index];
    bool is_known = memo->open || (memo->fingerprint && model.now - memo->finished_at < MINUTE);
    uint8_t fingerprint[FINGERPRINT_BYTES] = {0};
    memcpy(fingerprint, &wanted.fingerprint, sizeof wanted.fingerprint);

    struct dedup_entry *request = NULL;
    bool is_new = false;
    gpupool_error *error =
        dedup_table_claim(&model.tenants[tenant].real.dedup_table, (char[]){(char)('a' + index), 0},
                          fingerprint, model.now, &request, &is_new);
    bool clashes = is_known && memo->fingerprint != wanted.fingerprint;
    if ((is_known || error) &&
        answer_now(ON_repeat, error, clashes ? IS(INVALID_ARGUMENT) : IS(OK))) {
        EXPECT(!is_new);
        check_duplicate(memo, request);
    }
    if (is_known || error)
        return;
    EXPECT(is_new);
    if (memo->fingerprint)
        tally(ON_request_forgotten);
    *memo = wanted;
    memo->open = request;
    struct call *call = call_open(&memo->order);
    call->memo = memo;
    memo->start(call);
}

void order_send(const struct order *order, void (*start)(struct call *))
{
    if (calls_open_count() == CALLS)
        return;
    if (order->promise || order->is_alone || !one_in(12))
        start(call_open(order));
    else
        send_once((struct memo){*order, start, .fingerprint = world.steps + 1}, below(REQUEST_IDS));
}

/* The reply was lost, or is late, so the client asks again. */
void step_repeat(void)
{
    size_t first = below((uint64_t)TENANTS * REQUEST_IDS);
    for (size_t i = 0; i < (size_t)TENANTS * REQUEST_IDS; i++)
        if (memos[i / REQUEST_IDS][i % REQUEST_IDS].open)
            first = i;
    for (size_t i = first; i < first + (size_t)TENANTS * REQUEST_IDS; i++) {
        const struct memo *memo = &memos[i / REQUEST_IDS % TENANTS][i % REQUEST_IDS];
        if (memo->fingerprint && calls_open_count() < CALLS) {
            send_once(*memo, i % REQUEST_IDS);
            return;
        }
    }
}
