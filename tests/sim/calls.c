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

    struct origin origin;        /* It tells this call's receipt from an earlier one's. */
    enum status receipt_status;  /* Without host memory, the table's answer may be another. */
    uint64_t receipt_expires_at; /* 0 if it has none, or that is not due any more. */
    bool is_recalled, is_restored;
};

static struct call calls[CALLS];
static struct memo memos[TENANTS][REQUEST_IDS];

#define EACH_MEMO(memo) \
    for (struct memo *memo = (struct memo *)memos; \
         memo < (struct memo *)memos + (size_t)TENANTS * REQUEST_IDS; memo++)

void calls_reset(void)
{
    EXPECT_EQUAL(calls_open_count(), 0);
    calls_forget_answers();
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

bool calls_have_evicted(void)
{
    for (size_t i = 0; i < CALLS; i++)
        if (calls[i].is_open && calls[i].has_evicted)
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

/* A success has had its receipt since it took effect. */
static void keep_receipt(struct call *call, const gpupool_error *error)
{
    gpupool_error *failure = NULL;
    if (error) {
        struct iovec message = {(char *)error->message, strlen(error->message)};
        failure = receipt_add(device_enter(world.device), &call->key, error->status, message,
                              REQUEST_MEMORY);
        device_leave(world.device);
    }
    call->memo->receipt_status = error ? error->status : STATUS_OK;
    call->memo->receipt_expires_at = failure ? 0 : model.now + MINUTE;
    error_free(failure);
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
        if (call->has_shrunk_cache)
            tally(ON_promise_kept_by_cache);
    }
    if (call->has_emptied_cache)
        EXPECT_EQUAL(world.device->ledger.activity.cache_reserved_bytes, 0);
    if (call->order.must_fail && !error)
        fail("more was granted than the counters had offered");
    if (call->order.is_alone && error && !call_excuses(call) && !driver.is_lost) {
        if (call->has_evicted)
            fail("a name was evicted in vain: %s", error->message);
        if (ledger_has_evictables(&world.device->ledger))
            tally(ON_refused_without_evicting);
    }
    if (call->memo && world.has_vault)
        keep_receipt(call, error);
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
    if (memo->is_restored)
        tally(ON_repeat_after_restart);
    EXPECT_EQUAL(request->error ? request->error->status : STATUS_OK, memo->status);
    if (!request->error)
        EXPECT_EQUAL(*(const uint64_t *)request->reply, memo->first_id);
}

static gpupool_error *claim(const struct memo *memo, size_t index, struct dedup_entry **out,
                            bool *out_is_new)
{
    uint8_t fingerprint[FINGERPRINT_BYTES] = {0};
    memcpy(fingerprint, &memo->fingerprint, sizeof memo->fingerprint);
    return dedup_table_claim(&model.tenants[memo->order.caller.tenant].real.dedup_table,
                             (char[]){(char)('a' + index), 0}, fingerprint, model.now, out,
                             out_is_new);
}

static void send_once(struct memo wanted, size_t index)
{
    size_t tenant = wanted.order.caller.tenant;
    struct memo *memo = &memos[tenant][index];
    bool is_known = memo->open || (memo->fingerprint && model.now - memo->finished_at < MINUTE);
    struct dedup_entry *request = NULL;
    bool is_new = false;
    gpupool_error *error = claim(&wanted, index, &request, &is_new);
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
    *memo = (struct memo){wanted.order, wanted.start, wanted.fingerprint, request,
                          .origin = {world.steps + 1, 1}};
    struct call *call = call_open(&memo->order);
    call->memo = memo;
    call->key = (struct call_key){&model.tenants[tenant].real, request->id, request->fingerprint,
                                  memo->origin};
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

/* ---- Across a restart ---- */

void calls_cut_off(uint64_t committed_at)
{
    for (struct call *call = calls; call < calls + CALLS; call++) {
        if (call->is_open && call->is_reserving)
            model.unclear_refusals++;
        call->is_open = false;
    }
    EACH_MEMO (memo)
        memo->receipt_expires_at = subtract_floor(memo->receipt_expires_at, committed_at);
}

void calls_forget_recalls(void)
{
    EACH_MEMO (memo)
        memo->is_recalled = false;
}

/* An earlier call's receipt under the same id may come too, but only after one that is due. */
gpupool_error *calls_recall(void *state, const struct call_key *key, enum status status,
                            struct iovec answer)
{
    (void)state;
    size_t tenant = (size_t)(CONTAINER_OF(key->tenant, struct model_tenant, real) - model.tenants);
    EXPECT(key->request_id && key->request_id[0] >= 'a' && key->request_id[0] < 'a' + REQUEST_IDS);
    struct memo *memo = &memos[tenant][key->request_id[0] - 'a'];
    if (!origins_match(key->origin, memo->origin)) {
        EXPECT(memo->is_recalled || !memo->receipt_expires_at);
        return NULL;
    }
    EXPECT(!memo->open && !memo->is_recalled && status == memo->receipt_status);
    EXPECT(memcmp(key->fingerprint, &memo->fingerprint, sizeof memo->fingerprint) == 0);
    if (status == STATUS_OK) {
        EXPECT_EQUAL(answer.iov_len, max_u64(memo->order.count, 1) * sizeof memo->first_id);
        EXPECT(memcmp(answer.iov_base, &memo->first_id, sizeof memo->first_id) == 0);
    }
    memo->is_recalled = true;
    return NULL;
}

static void remember_again(struct memo *memo)
{
    size_t index = (size_t)(memo - (struct memo *)memos) % REQUEST_IDS;
    bool is_new = false;
    EXPECT(!claim(memo, index, &memo->open, &is_new) && is_new);
    gpupool_error *error = NULL;
    if (memo->receipt_status != STATUS_OK)
        error = error_new(memo->receipt_status, "it was refused before the restart");
    remember(memo, error, memo->first_id);
    tally(error ? ON_refusal_restored : ON_answer_restored);
    error_free(error);
    memo->is_restored = true;
}

void calls_resume(uint64_t began_at)
{
    bool were_paused = faults_are_paused;
    faults_are_paused = true;
    EACH_MEMO (memo) {
        if (memo->receipt_expires_at && !memo->is_recalled)
            fail("the answer to a request did not outlast the restart");
        if (memo->receipt_expires_at)
            memo->receipt_expires_at += began_at;
        if (memo->is_recalled)
            remember_again(memo);
        else
            *memo = (struct memo){0};
    }
    faults_are_paused = were_paused;
}

void calls_forget_answers(void)
{
    memset(memos, 0, sizeof memos);
}
