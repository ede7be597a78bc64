#include "client/src/cache/batch.h"

#include <stdlib.h>

#include "client/src/base/transfer.h"
#include "client/src/cache/crew.h"
#include "client/src/cache/plan.h"
#include "client/src/cache/survey.h"
#include "client/src/calls/transport/keys.h"
#include "common/text.h"

/* Batches in the background wait for their turn only behind others of their own lane. */
enum lane { LANE_LOOKUPS, LANE_GETS, LANE_PUTS, LANE_COUNT };
enum { BATCHES_IN_A_LANE = 8, HELPERS_IN_A_LANE = 256 };
/* The first may meet a dead direct connection, and the second a dead one of gRPC's. */
enum { MAX_ATTEMPTS = 3 };
#define FULL_QUEUE_PAUSE (50 * MILLISECOND)

/* A batch in the background. */
struct started_batch {
    gpupool_transfer transfer;
    struct task task;
    gpupool_client *client;
    struct request request;
    char name_space[MAX_NAMESPACE_BYTES + 1];
    LIST_ENTRY(started_batch) in_cache;
};

struct cache {
    struct survey survey;
    struct crew runners[LANE_COUNT], helpers[LANE_COUNT];
    LIST_HEAD(, started_batch) running; /* Under the lock. */
};

static enum lane lane_of(const struct request *request)
{
    if (request->verb == GPUPOOL_CACHE_PUT)
        return LANE_PUTS;
    bool is_get = request->verb == GPUPOOL_CACHE_GET || request->verb == GPUPOOL_CACHE_GET_INTO;
    return is_get ? LANE_GETS : LANE_LOOKUPS;
}

gpupool_error *cache_create(gpupool_client *client)
{
    struct cache *cache = malloc(sizeof *cache);
    if (!cache)
        return error_no_memory();
    LIST_INIT(&cache->running);
    survey_init(&cache->survey, client);
    for (size_t i = 0; i < LANE_COUNT; i++) {
        crew_init(&cache->runners[i], BATCHES_IN_A_LANE);
        crew_init(&cache->helpers[i], HELPERS_IN_A_LANE);
    }
    client->cache = cache;
    return NULL;
}

void cache_destroy(gpupool_client *client)
{
    struct cache *cache = client->cache;
    if (!cache)
        return;
    client_lock(client);
    struct started_batch *batch;
    LIST_FOREACH (batch, &cache->running, in_cache)
        batch->transfer.is_cancelled = true;
    client_unlock(client);
    for (size_t i = 0; i < LANE_COUNT; i++) {
        crew_destroy(&cache->runners[i]);
        crew_destroy(&cache->helpers[i]);
    }
    survey_destroy(&cache->survey);
    free(cache);
}

/* ---- One strand ---- */

/* Any call of the cache is safe to repeat. None waits for a daemon to come back, though. */
static gpupool_error *call_server(const struct key_call *call, struct member *member,
                                  struct rpc_attempt *attempt)
{
    for (int attempts_left = MAX_ATTEMPTS - 1;; attempts_left--) {
        gpupool_error *error = keys_call_once(call, attempt);
        if (!error || !attempt->is_worth_repeating || attempts_left == 0)
            return error;
        error_free(error);
        survey_note_doubt(&call->server->client->cache->survey, member);
    }
}

/* A server queues long lookups and deletes, and turns them away while a tenant has too many there.
 * That passes soon, and says nothing of the keys. */
static gpupool_error *call_when_admitted(const struct key_call *call, struct member *member,
                                         struct rpc_attempt *attempt)
{
    bool may_be_queued = call->count > MAX_UNQUEUED_KEYS && (call->verb == GPUPOOL_CACHE_CONTAINS ||
                                                             call->verb == GPUPOOL_CACHE_DELETE);
    uint64_t deadline = may_be_queued ? monotonic_ns() + call->server->client->timeout : 0;
    for (;;) {
        gpupool_error *error = call_server(call, member, attempt);
        if (!error_is(error, STATUS_LIMIT_EXCEEDED) || monotonic_ns() >= deadline)
            return error;
        error_free(error);
        nanosleep(&(struct timespec){.tv_nsec = FULL_QUEUE_PAUSE}, NULL);
    }
}

/* Whether the failure is the caller's to hear of. Any other is a server's, and only makes misses.
 */
static bool fails_batch(const gpupool_error *error, const struct rpc_attempt *attempt)
{
    return error_is_refusal(error) || error_is(error, STATUS_INVALID_ARGUMENT) ||
           (error_is(error, STATUS_OUT_OF_HOST_MEMORY) && !attempt->is_answered);
}

/* After a call that failed, the items that are left stay misses. */
static gpupool_error *run_strand(const struct plan *plan, struct strand strand)
{
    struct survey *survey = &strand.member->server->client->cache->survey;
    struct rpc_attempt attempt;
    gpupool_error *error = NULL;
    while (strand.start < strand.end && !error) {
        struct key_call call = plan_take_call(plan, &strand);
        error = call_when_admitted(&call, strand.member, &attempt);
    }
    if (!error || fails_batch(error, &attempt))
        return error;

    /* Whoever cancels may have tired of a server that hangs. */
    gpupool_error *cancel = check_batch_cancelled(plan->request->is_cancelled);
    if (attempt.is_answered || cancel)
        survey_note_doubt(survey, strand.member);
    else
        survey_note_down(survey, strand.member, error_is(error, STATUS_DEADLINE_EXCEEDED));
    error_free(error);
    return cancel;
}

/* ---- Strands side by side ---- */

struct errand {
    struct task task;
    struct team *team;
    struct strand strand;
    bool is_submitted;
};

struct team {
    gpupool_transfer transfer; /* It has a job for each errand. */
    const struct plan *plan;
    struct errand errands[];
};

static void free_team(gpupool_transfer *transfer)
{
    free(CONTAINER_OF(transfer, struct team, transfer));
}

static void run_errand(struct task *task)
{
    struct errand *errand = CONTAINER_OF(task, struct errand, task);
    transfer_end_job(&errand->team->transfer, run_strand(errand->team->plan, errand->strand));
}

static gpupool_error *run_strands(const struct plan *plan, struct crew *helpers)
{
    size_t count = plan->strand_count;
    if (count <= 1)
        return count ? run_strand(plan, plan->strands[0]) : NULL;
    struct team *team = malloc(sizeof *team + count * sizeof *team->errands);
    if (!team)
        return error_no_memory();
    transfer_init(&team->transfer, free_team);
    team->transfer.jobs_left = count;
    team->plan = plan;
    for (size_t i = 0; i < count; i++) {
        struct errand *errand = &team->errands[i];
        *errand = (struct errand){.task.run = run_errand, .team = team, .strand = plan->strands[i]};
        if (i == 0)
            continue;
        gpupool_error *error = crew_submit(helpers, &errand->task);
        errand->is_submitted = !error;
        error_free(error);
    }
    /* This thread does the first, and then any that no helper has taken. */
    for (size_t i = 0; i < count; i++) {
        struct errand *errand = &team->errands[i];
        if (!errand->is_submitted || crew_withdraw(helpers, &errand->task))
            run_errand(&errand->task);
    }
    return transfer_finish(&team->transfer);
}

/* ---- A whole batch ---- */

static gpupool_error *run_prepared(gpupool_client *client, const struct request *request)
{
    struct cache *cache = client->cache;
    if (request->count == 0)
        return NULL;
    struct ranking *ranking = NULL;
    TRY(survey_take_ranking(&cache->survey, request->is_cancelled, &ranking));
    struct plan plan = {0};
    gpupool_error *error = ranking->member_count ? plan_make(request, ranking, &plan) : NULL;
    if (!error)
        error = run_strands(&plan, &cache->helpers[lane_of(request)]);
    plan_destroy(&plan);
    survey_give_ranking(&cache->survey, ranking);
    for (size_t i = 0; error && i < request->count; i++)
        item_forget(&request->items[i]);
    return error;
}

gpupool_error *batch_run(gpupool_client *client, const struct request *request)
{
    TRY(request_prepare(request));
    return run_prepared(client, request);
}

/* ---- In the background ---- */

static void free_started(gpupool_transfer *transfer)
{
    free(CONTAINER_OF(transfer, struct started_batch, transfer));
}

static void run_started(struct task *task)
{
    struct started_batch *batch = CONTAINER_OF(task, struct started_batch, task);
    client_lock(batch->client);
    LIST_INSERT_HEAD(&batch->client->cache->running, batch, in_cache);
    if (batch->client->is_closing)
        batch->transfer.is_cancelled = true;
    client_unlock(batch->client);
    gpupool_error *error = run_prepared(batch->client, &batch->request);
    client_lock(batch->client);
    LIST_REMOVE(batch, in_cache);
    client_unlock(batch->client);
    transfer_end_job(&batch->transfer, error);
}

/* The client is still there, since it waits for every batch that is in a crew. */
static bool withdraw_started(gpupool_transfer *transfer)
{
    struct started_batch *batch = CONTAINER_OF(transfer, struct started_batch, transfer);
    return crew_withdraw(&batch->client->cache->runners[lane_of(&batch->request)], &batch->task);
}

gpupool_error *batch_start(gpupool_client *client, const struct request *request,
                           gpupool_transfer **out)
{
    TRY(request_prepare(request));
    struct started_batch *batch = malloc(sizeof *batch);
    if (!batch)
        return error_no_memory();
    *batch = (struct started_batch){.task.run = run_started, .client = client, .request = *request};
    transfer_init(&batch->transfer, free_started);
    batch->transfer.withdraw = withdraw_started;
    batch->transfer.jobs_left = 1;
    text_copy(batch->name_space, sizeof batch->name_space, request->name_space);
    batch->request.name_space = batch->name_space;
    batch->request.is_cancelled = &batch->transfer.is_cancelled;

    gpupool_error *error = crew_submit(&client->cache->runners[lane_of(request)], &batch->task);
    if (error)
        transfer_free(&batch->transfer);
    else
        *out = &batch->transfer;
    return error;
}
