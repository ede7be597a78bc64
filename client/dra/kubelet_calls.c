#include "client/dra/kubelet_calls.h"

#include <sys/queue.h>

#include "client/cli/support/strings.h"
#include "client/dra/chore.h"
#include "client/dra/claim_files.h"
#include "client/dra/counters.h"
#include "client/dra/prepare.h"
#include "common/text.h"

/* Each answer takes memory, and a pod has far fewer. */
enum { MAX_CLAIMS_IN_CALL = 1024 };

struct job {
    struct rpc_call *call;
    const Kubelet__Claims *request;
    void (*run)(struct kubelet_calls *calls, const struct job *job);
    STAILQ_ENTRY(job) in_queue;
};

struct kubelet_calls {
    struct chore chore;
    struct node *node;
    struct survey *survey;
    struct api_server *api;
    pthread_mutex_t lock;
    STAILQ_HEAD(, job) queue;
};

/* Takes the error. The text is from malloc, is empty for success, and is valid UTF-8. */
static char *conclude(const char *verb, const Kubelet__Claim *claim, gpupool_error *error)
{
    if (error)
        log_warning("cannot %s the claim %s/%s: %s", verb, claim->name_space, claim->name,
                    error->message);
    else
        log_info("%sd the claim %s/%s", verb, claim->name_space, claim->name);
    char *text = or_exit(text_escape(error ? error->message : ""));
    error_free(error);
    return text;
}

/* The kubelet has given up and will ask again, perhaps for the opposite. */
static gpupool_error *require_wanted(const struct job *job)
{
    if (rpc_call_is_cancelled(job->call))
        return error_new(STATUS_CANCELLED, "the kubelet no longer waits for it");
    return NULL;
}

/* ---- Preparing ---- */

/* One claim's entry in the reply, with all that it points to. */
struct prepare_answer {
    Kubelet__PrepareReply__ClaimsEntry entry;
    Kubelet__Prepared value;
    struct prepared prepared;
    Kubelet__Device *list[MAX_RESULTS];
    struct device_answer {
        Kubelet__Device message;
        char *request, *cdi_names[2];
        struct pool_name pool;
    } devices[MAX_RESULTS];
};

static void describe_device(const struct options *options, struct prepare_answer *answer, size_t i)
{
    struct result *result = &answer->prepared.allocation.results[i];
    const char *uuid = answer->prepared.uuids[i];
    struct device_answer *device = &answer->devices[i];
    Kubelet__Device *message = answer->list[i] = &device->message;
    device->request = result->request;
    device->pool = pool_name_of(options, result->device);
    kubelet__device__init(message);
    message->requests = &device->request;
    message->n_requests = 1;
    message->pool = device->pool.text;
    message->name = result->device;
    message->share_id = result->share_id;
    message->cdi_names = device->cdi_names;
    device->cdi_names[message->n_cdi_names++] =
        text_of("%s/" CDI_CLASS "=%s", options->driver_name, answer->entry.key);
    if (*options->gpu_cdi_kind && is_gpu(uuid))
        device->cdi_names[message->n_cdi_names++] = text_of("%s=%s", options->gpu_cdi_kind, uuid);
}

static gpupool_error *prepare_one(struct kubelet_calls *calls, const struct job *job,
                                  const Kubelet__Claim *claim, struct prepare_answer *answer)
{
    struct claim_name id;
    TRY(require_wanted(job));
    TRY(claim_name_set(&id, claim->uid, claim->name_space, claim->name));
    TRY(prepare_claim(calls->node, calls->api, &id, &answer->prepared));
    answer->value.devices = answer->list;
    answer->value.n_devices = answer->prepared.allocation.count;
    for (size_t i = 0; i < answer->value.n_devices; i++)
        describe_device(calls->node->options, answer, i);
    return NULL;
}

static void run_prepare(struct kubelet_calls *calls, const struct job *job)
{
    size_t count = job->request->n_claims;
    struct prepare_answer *answers = or_exit(calloc(count + 1, sizeof *answers));
    Kubelet__PrepareReply__ClaimsEntry *entries[MAX_CLAIMS_IN_CALL];
    for (size_t i = 0; i < count; i++) {
        const Kubelet__Claim *claim = job->request->claims[i];
        struct prepare_answer *answer = &answers[i];
        entries[i] = &answer->entry;
        kubelet__prepare_reply__claims_entry__init(&answer->entry);
        kubelet__prepared__init(&answer->value);
        answer->entry.key = claim->uid;
        answer->entry.value = &answer->value;
        answer->value.error = conclude("prepare", claim, prepare_one(calls, job, claim, answer));
        dra_counters.prepares_total++;
        if (*answer->value.error)
            dra_counters.prepare_failures_total++;
    }
    Kubelet__PrepareReply reply = KUBELET__PREPARE_REPLY__INIT;
    reply.claims = entries;
    reply.n_claims = count;
    rpc_call_reply(job->call, NULL, &reply);
    for (size_t i = 0; i < count; i++) {
        free(answers[i].value.error);
        for (size_t k = 0; k < answers[i].value.n_devices; k++) {
            free(answers[i].devices[k].cdi_names[0]);
            free(answers[i].devices[k].cdi_names[1]);
        }
    }
    free(answers);
}

/* ---- Unpreparing ---- */

static gpupool_error *unprepare_one(struct kubelet_calls *calls, const struct job *job,
                                    const Kubelet__Claim *claim)
{
    TRY(require_wanted(job));
    return unprepare_claim(calls->node, claim->uid);
}

static void run_unprepare(struct kubelet_calls *calls, const struct job *job)
{
    size_t count = job->request->n_claims;
    struct unprepare_answer {
        Kubelet__UnprepareReply__ClaimsEntry entry;
        Kubelet__Unprepared value;
    } *answers = or_exit(calloc(count + 1, sizeof *answers));
    Kubelet__UnprepareReply__ClaimsEntry *entries[MAX_CLAIMS_IN_CALL];
    for (size_t i = 0; i < count; i++) {
        const Kubelet__Claim *claim = job->request->claims[i];
        struct unprepare_answer *answer = &answers[i];
        entries[i] = &answer->entry;
        kubelet__unprepare_reply__claims_entry__init(&answer->entry);
        kubelet__unprepared__init(&answer->value);
        answer->entry.key = claim->uid;
        answer->entry.value = &answer->value;
        answer->value.error = conclude("unprepare", claim, unprepare_one(calls, job, claim));
        dra_counters.unprepares_total++;
        if (*answer->value.error)
            dra_counters.unprepare_failures_total++;
    }
    /* The answer lets the scheduler give these bytes away, but a name in use may keep some. */
    survey_publish_now(calls->survey);
    Kubelet__UnprepareReply reply = KUBELET__UNPREPARE_REPLY__INIT;
    reply.claims = entries;
    reply.n_claims = count;
    rpc_call_reply(job->call, NULL, &reply);
    for (size_t i = 0; i < count; i++)
        free(answers[i].value.error);
    free(answers);
}

/* ---- The queue ---- */

static gpupool_error *run_jobs(void *state)
{
    struct kubelet_calls *calls = state;
    for (;;) {
        pthread_mutex_lock(&calls->lock);
        struct job *job = STAILQ_FIRST(&calls->queue);
        if (job)
            STAILQ_REMOVE_HEAD(&calls->queue, in_queue);
        pthread_mutex_unlock(&calls->lock);
        if (!job)
            return NULL;
        job->run(calls, job);
        free(job);
    }
}

static void submit(struct kubelet_calls *calls, struct job wanted)
{
    if (wanted.request->n_claims > MAX_CLAIMS_IN_CALL) {
        rpc_call_reply(wanted.call,
                       error_new(STATUS_INVALID_ARGUMENT, "a call may have at most %d claims",
                                 MAX_CLAIMS_IN_CALL),
                       NULL);
        return;
    }
    struct job *job = or_exit(malloc(sizeof *job));
    *job = wanted;
    pthread_mutex_lock(&calls->lock);
    STAILQ_INSERT_TAIL(&calls->queue, job, in_queue);
    pthread_mutex_unlock(&calls->lock);
    chore_hurry(&calls->chore);
}

void kubelet_calls_prepare(struct kubelet_calls *calls, struct rpc_call *call,
                           const Kubelet__Claims *request)
{
    submit(calls, (struct job){.call = call, .request = request, .run = run_prepare});
}

void kubelet_calls_unprepare(struct kubelet_calls *calls, struct rpc_call *call,
                             const Kubelet__Claims *request)
{
    submit(calls, (struct job){.call = call, .request = request, .run = run_unprepare});
}

gpupool_error *kubelet_calls_start(struct node *node, struct survey *survey,
                                   struct kubelet_calls **out)
{
    struct api_server *api = NULL;
    TRY(api_server_open(node->options, &api));
    struct kubelet_calls *calls = or_exit(calloc(1, sizeof *calls));
    calls->chore = (struct chore){.run = run_jobs, .state = calls, .period = HOUR};
    calls->node = node;
    calls->survey = survey;
    calls->api = api;
    pthread_mutex_init(&calls->lock, NULL);
    STAILQ_INIT(&calls->queue);
    *out = calls;
    return chore_start(&calls->chore);
}
