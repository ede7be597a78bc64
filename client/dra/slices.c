#include "client/dra/slices.h"

#include <stdatomic.h>

#include "client/cli/support/or_exit.h"
#include "client/dra/api_server.h"
#include "client/dra/chore.h"
#include "client/dra/counters.h"
#include "client/dra/json_path.h"
#include "common/threads.h"

#define SLICES RESOURCE_API "/resourceslices"

/* In intervals. Each write wakes the scheduler, so a slice grows only after a time of quiet. */
enum { RISE_DELAY = 5, RETRY_PERIOD = 5, CHECK_PERIOD = 30 };

#define LONGEST_WAIT (5 * SECOND)

struct slices {
    struct chore chore;
    const struct options *options;
    _Atomic bool needs_check, has_failed;

    pthread_mutex_t lock;
    pthread_cond_t tried;
    struct offers *news;               /* Whoever takes it out owns it. */
    uint64_t offer_count, tried_count; /* The second is of those that the thread has dealt with. */

    /* The thread's own. */
    struct api_server *api;
    struct offers *offers;
    json_t *published; /* The slices, by name. */
    json_t *rise_at;   /* When each may next grow. */
    uint64_t checked_at;
    char node_uid[UID_BYTES];
};

/* The kubelet deletes a node's slices when it starts, and when a driver has been away. They come
 * back with no delay. */
static void replace_published(struct slices *slices, json_t *found)
{
    const char *name;
    json_t *slice;
    json_object_foreach (slices->published, name, slice)
        if (!json_object_get(found, name))
            json_object_del(slices->rise_at, name);
    json_decref(slices->published);
    slices->published = found;
}

static gpupool_error *read_published(struct slices *slices)
{
    const struct options *options = slices->options;
    json_t *list = NULL, *slice;
    size_t i;
    TRY(api_request(slices->api, "GET", NULL, &list,
                    SLICES "?fieldSelector=spec.nodeName%%3D%s,spec.driver%%3D%s",
                    options->node_name, options->driver_name));
    json_t *found = json_object();
    json_array_foreach (json_at(list, "items"), i, slice) {
        const char *name = json_text_at(slice, "metadata.name");
        if (is_dns_subdomain(name) && json_has_text(slice, "spec.nodeName", options->node_name) &&
            json_has_text(slice, "spec.driver", options->driver_name))
            json_object_set(found, name, slice);
    }
    json_decref(list);
    replace_published(slices, found);
    slices->checked_at = monotonic_ns();
    /* The node may have been made anew. */
    slices->node_uid[0] = '\0';
    return NULL;
}

static bool is_offered(const struct slices *slices, const struct offers *offers, const char *name)
{
    for (size_t i = 0; offers && i < offers->count; i++)
        if (strcmp(slice_name_of(slices->options, &offers->items[i]).text, name) == 0)
            return true;
    return false;
}

static void note_write(struct slices *slices, const char *name)
{
    uint64_t rise_at = monotonic_ns() + RISE_DELAY * slices->options->interval;
    json_object_set_new(slices->rise_at, name, json_integer((json_int_t)rise_at));
    dra_counters.slice_writes_total++;
}

/* `kept` may be NULL. */
static gpupool_error *withdraw_all_but(struct slices *slices, const struct offers *kept)
{
    const char *name;
    json_t *slice;
    void *next;
    json_object_foreach_safe (slices->published, next, name, slice) {
        if (is_offered(slices, kept, name))
            continue;
        gpupool_error *error = api_request(slices->api, "DELETE", NULL, NULL, SLICES "/%s", name);
        if (error && !error_is(error, STATUS_NOT_FOUND))
            return error;
        error_free(error);
        log_info("withdrew the slice %s", name);
        note_write(slices, name);
        json_object_del(slices->published, name);
    }
    return NULL;
}

static gpupool_error *apply(struct slices *slices, const char *name, const json_t *slice,
                            bool is_trial)
{
    json_t *stored = NULL;
    TRY(api_request(slices->api, "PATCH", slice, &stored,
                    SLICES "/%s?fieldManager=gpupool-dra&force=true%s", name,
                    is_trial ? "&dryRun=All" : ""));
    bool is_shared = slice_is_shared(stored);
    if (!is_trial) {
        json_object_set(slices->published, name, stored);
        note_write(slices, name);
    }
    json_decref(stored);
    dra_counters.feature_gate_missing = !is_shared;
    if (is_shared)
        return NULL;
    TRY(withdraw_all_but(slices, NULL));
    return error_new(STATUS_UNSUPPORTED,
                     "the API server drops the fields that let claims share a GPU; turn on the "
                     "feature gate " FEATURE_GATE " there, in the scheduler and in the kubelets");
}

static bool needs_write(const struct slices *slices, const char *name, const struct offer *offer)
{
    const json_t *slice = json_object_get(slices->published, name);
    if (slice && (offer->bytes < slice_bytes(slice) || !slice_is_shared(slice) ||
                  !slice_has_attributes(slice, offer)))
        return true;
    uint64_t rise_at = (uint64_t)json_integer_value(json_object_get(slices->rise_at, name));
    return offer->bytes > slice_bytes(slice) && monotonic_ns() >= rise_at;
}

static gpupool_error *publish(struct slices *slices, const struct offer *offer)
{
    const struct options *options = slices->options;
    struct slice_name name = slice_name_of(options, offer);
    if (!needs_write(slices, name.text, offer))
        return NULL;
    if (!*slices->node_uid)
        TRY(api_get_uid(slices->api, "nodes", options->node_name, slices->node_uid));
    const json_t *previous = json_object_get(slices->published, name.text);
    bool is_new = !slice_is_shared(previous);
    json_t *slice = or_exit(slice_describe(options, slices->node_uid, offer, previous));
    /* Without the sharing fields, even a moment would let one claim take the whole device. */
    gpupool_error *error = is_new ? apply(slices, name.text, slice, true) : NULL;
    if (!error)
        error = apply(slices, name.text, slice, false);
    if (!error && is_new)
        log_info("published the slice %s with %s", name.text, format_size(offer->bytes).text);
    json_decref(slice);
    return error;
}

static gpupool_error *bring_up_to_date(struct slices *slices)
{
    if (atomic_exchange(&slices->needs_check, false) ||
        monotonic_ns() - slices->checked_at > CHECK_PERIOD * slices->options->interval)
        TRY(read_published(slices));
    TRY(withdraw_all_but(slices, slices->offers));
    for (size_t i = 0; i < slices->offers->count; i++)
        TRY(publish(slices, &slices->offers->items[i]));
    return NULL;
}

static void count_published(const struct slices *slices)
{
    const char *name;
    json_t *slice;
    uint64_t bytes = 0;
    json_object_foreach (slices->published, name, slice)
        bytes += slice_bytes(slice);
    dra_counters.published_bytes = bytes;
    dra_counters.published_devices = json_object_size(slices->published);
}

static gpupool_error *keep(void *state)
{
    struct slices *slices = state;
    pthread_mutex_lock(&slices->lock);
    uint64_t offer_count = slices->offer_count;
    if (slices->news) {
        free(slices->offers);
        slices->offers = slices->news;
        slices->news = NULL;
    }
    pthread_mutex_unlock(&slices->lock);
    if (!slices->offers)
        return NULL;
    gpupool_error *error = bring_up_to_date(slices);
    /* A write that got no answer may have been made. */
    if (error)
        slices->needs_check = true;
    count_published(slices);
    slices->has_failed = error != NULL;
    dra_counters.slices_current = !error;
    pthread_mutex_lock(&slices->lock);
    slices->tried_count = offer_count;
    pthread_cond_broadcast(&slices->tried);
    pthread_mutex_unlock(&slices->lock);
    return error;
}

gpupool_error *slices_start(const struct options *options, struct slices **out)
{
    struct api_server *api = NULL;
    TRY(api_server_open(options, &api));
    struct slices *slices = or_exit(malloc(sizeof *slices));
    *slices = (struct slices){.chore = {.failure = "cannot publish the devices",
                                        .run = keep,
                                        .state = slices,
                                        .period = options->interval,
                                        .period_after_failure = RETRY_PERIOD * options->interval},
                              .options = options,
                              .needs_check = true,
                              .api = api,
                              .published = json_object(),
                              .rise_at = json_object()};
    pthread_mutex_init(&slices->lock, NULL);
    condition_init(&slices->tried);
    *out = slices;
    return chore_start(&slices->chore);
}

void slices_offer(struct slices *slices, const struct offers *offers)
{
    struct offers *copy = or_exit(malloc(sizeof *copy));
    *copy = *offers;
    pthread_mutex_lock(&slices->lock);
    free(slices->news);
    slices->news = copy;
    slices->offer_count++;
    pthread_mutex_unlock(&slices->lock);
    /* An API server that fails is not pressed. */
    if (!slices->has_failed)
        chore_hurry(&slices->chore);
}

void slices_await(struct slices *slices)
{
    uint64_t deadline = monotonic_ns() + LONGEST_WAIT;
    pthread_mutex_lock(&slices->lock);
    uint64_t wanted = slices->offer_count;
    while (slices->tried_count < wanted && !slices->has_failed && monotonic_ns() < deadline)
        condition_wait(&slices->tried, &slices->lock, deadline);
    pthread_mutex_unlock(&slices->lock);
}

void slices_check_soon(struct slices *slices)
{
    slices->needs_check = true;
    chore_hurry(&slices->chore);
}
