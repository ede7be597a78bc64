#include "client/dra/sweep.h"

#include <string.h>

#include "client/cli/support/or_exit.h"
#include "client/dra/api_server.h"
#include "client/dra/chore.h"
#include "client/dra/counters.h"
#include "common/text.h"

/* In intervals. */
enum { PERIOD = 600, RETRY_PERIOD = 30 };

struct sweep {
    struct chore chore;
    struct node *node;
    struct api_server *api;
    struct devices devices;
    uint64_t claims_due_at;
};

/* ---- Claims ---- */

static gpupool_error *sweep_claim(struct sweep *sweep, const struct claim_name *id)
{
    struct node *node = sweep->node;
    uint64_t asked_at = monotonic_ns();
    struct allocation allocation;
    json_t *object = NULL;
    gpupool_error *why = api_get_claim(sweep->api, id->name_space, id->name, id->uid, &object);
    if (!why)
        why = allocation_read(node->options, object, &allocation);
    json_decref(object);
    if (!error_is(why, STATUS_NOT_FOUND))
        return why;

    gpupool_error *error = NULL;
    pthread_mutex_lock(&node->lock);
    const struct claim *claim = node_find_claim(node, id->uid);
    /* It may have been allocated and prepared again since that answer. */
    bool is_over = claim && claim->prepared_at < asked_at;
    if (is_over)
        error = node_free_claim(node, id->uid);
    pthread_mutex_unlock(&node->lock);
    if (is_over && !error) {
        dra_counters.freed_claims_total++;
        log_info("freed the claim %s/%s: %s", id->name_space, id->name, why->message);
    }
    error_free(why);
    return error;
}

static gpupool_error *sweep_claims(struct sweep *sweep)
{
    struct node *node = sweep->node;
    size_t count = 0;
    pthread_mutex_lock(&node->lock);
    struct claim_name *ids = or_exit(calloc(dra_counters.claims + 1, sizeof *ids));
    for (const struct claim *claim = node->claims; claim; claim = claim->next)
        ids[count++] = claim->id;
    pthread_mutex_unlock(&node->lock);

    gpupool_error *error = NULL;
    for (size_t i = 0; i < count && !error_is_transport(error); i++)
        error = error_first(sweep_claim(sweep, &ids[i]), error);
    free(ids);
    return error;
}

/* ---- Namespaces ---- */

/* For each tenant, a list of its names, each with its device, and of its namespaces of the cache.
 */
struct holdings {
    json_t *by_tenant;
    size_t ordinal;
};

static void add_holding(struct holdings *holdings, const char *tenant, json_t *holding)
{
    if (!json_object_get(holdings->by_tenant, tenant))
        json_object_set_new(holdings->by_tenant, tenant, json_array());
    json_array_append_new(json_object_get(holdings->by_tenant, tenant), holding);
}

static int note_name(const gpupool_name_info *name, void *state)
{
    struct holdings *holdings = state;
    add_holding(holdings, name->tenant,
                json_pack("{so sI}", "name", json_string_nocheck(name->name), "device",
                          (json_int_t)holdings->ordinal));
    return 0;
}

static int note_cache(const gpupool_namespace_info *cache, void *holdings)
{
    add_holding(holdings, cache->tenant,
                json_pack("{so}", "name", json_string_nocheck(cache->name)));
    return 0;
}

static gpupool_error *list_holdings(struct sweep *sweep, struct holdings *holdings)
{
    gpupool_client *client = sweep->node->client;
    TRY(devices_read(client, &sweep->devices));
    for (size_t i = 0; i < sweep->devices.count; i++) {
        holdings->ordinal = sweep->devices.items[i].ordinal;
        TRY(gpupool_list_names(client, holdings->ordinal, note_name, holdings));
        TRY(gpupool_list_namespaces(client, holdings->ordinal, note_cache, holdings));
    }
    return NULL;
}

static gpupool_error *remove_holding(gpupool_client *client, const char *tenant,
                                     const json_t *holding)
{
    const char *name = json_string_value(json_object_get(holding, "name"));
    const json_t *device = json_object_get(holding, "device");
    gpupool_error *error =
        device ? gpupool_name_delete(client, (size_t)json_integer_value(device), name, tenant)
               : gpupool_namespace_clear(client, name, tenant, NULL, NULL);
    if (!error_is(error, STATUS_NOT_FOUND))
        return error;
    error_free(error);
    return NULL;
}

/* A tenant whose name is not NAMESPACE/UID is not the driver's. */
static gpupool_error *sweep_tenant(struct sweep *sweep, const char *tenant, const json_t *holdings)
{
    const char *slash = strchr(tenant, '/');
    char name_space[LABEL_BYTES], uid[UID_BYTES] = "";
    if (!slash || !is_uid(slash + 1) || slash - tenant >= LABEL_BYTES)
        return NULL;
    text_copy(name_space, (size_t)(slash - tenant) + 1, tenant);
    if (!is_dns_label(name_space))
        return NULL;
    gpupool_error *error = api_get_uid(sweep->api, "namespaces", name_space, uid);
    if (error && !error_is(error, STATUS_NOT_FOUND))
        return error;
    error_free(error);
    if (strcmp(uid, slash + 1) == 0)
        return NULL;
    for (size_t i = 0; i < json_array_size(holdings); i++)
        TRY(remove_holding(sweep->node->client, tenant, json_array_get(holdings, i)));
    dra_counters.cleared_tenants_total++;
    log_info("removed the names and the cache of %s, whose namespace is gone", tenant);
    return NULL;
}

static gpupool_error *sweep_namespaces(struct sweep *sweep)
{
    struct holdings holdings = {json_object(), 0};
    gpupool_error *error = list_holdings(sweep, &holdings);
    const char *tenant;
    json_t *list;
    json_object_foreach (holdings.by_tenant, tenant, list)
        if (!error_is_transport(error))
            error = error_first(sweep_tenant(sweep, tenant, list), error);
    json_decref(holdings.by_tenant);
    return error;
}

static gpupool_error *sweep_all(void *state)
{
    struct sweep *sweep = state;
    gpupool_error *error = NULL;
    /* While only the daemon is away, the API server is not asked for every claim at each try. */
    if (monotonic_ns() >= sweep->claims_due_at) {
        error = sweep_claims(sweep);
        sweep->claims_due_at = error ? 0 : monotonic_ns() + sweep->chore.period;
    }
    TRY(error_first(error, sweep_namespaces(sweep)));
    dra_counters.sweeps_total++;
    return NULL;
}

gpupool_error *sweep_start(struct node *node)
{
    uint64_t interval = node->options->interval;
    struct api_server *api = NULL;
    TRY(api_server_open(node->options, &api));
    struct sweep *sweep = or_exit(calloc(1, sizeof *sweep));
    sweep->chore = (struct chore){.failure = "cannot look for deleted claims and namespaces",
                                  .run = sweep_all,
                                  .state = sweep,
                                  .period = PERIOD * interval,
                                  .period_after_failure = RETRY_PERIOD * interval};
    sweep->node = node;
    sweep->api = api;
    return chore_start(&sweep->chore);
}
