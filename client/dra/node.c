#include "client/dra/node.h"

#include <string.h>

#include "client/dra/claim_files.h"
#include "client/dra/counters.h"
#include "client/dra/files.h"
#include "common/limits.h"

#define KEY_PREFIX "dra/"
#define DRIVER_LABEL "driver"
/* Whom a daemon without tenants takes every caller for. */
#define OPEN_TENANT "default"

static void take_stored_claim(void *node, struct claim *claim)
{
    node_add_claim(node, claim);
}

gpupool_error *node_open(struct node *node, const struct options *options)
{
    node->options = options;
    node->needs_audit = true;
    pthread_mutex_init(&node->lock, NULL);
    TRY(gpupool_connect(options->server.text, NULL, &node->client));
    TRY(folder_make(options->claims_folder, 0700));
    TRY(folder_make(options->cdi_folder, 0755));
    pthread_mutex_lock(&node->lock);
    gpupool_error *error = claim_files_load(options, take_stored_claim, node);
    pthread_mutex_unlock(&node->lock);
    return error;
}

struct device_query {
    struct devices *devices;
    gpupool_error *error;
};

static int copy_devices(const gpupool_server_info *server, void *state)
{
    struct device_query *query = state;
    if (server->error)
        query->error = error_copy(server->error);
    else if (server->role != GPUPOOL_ROLE_ADMIN)
        query->error = error_new(STATUS_PERMISSION_DENIED,
                                 "GPUPOOL_TOKEN_FILE must have an admin's token, and %s is none",
                                 server->tenant);
    else if (strcmp(server->tenant, OPEN_TENANT) == 0)
        query->error = error_new(STATUS_WRONG_STATE,
                                 "it must have tenants, so that a pod's token binds the pod, and "
                                 "the driver's must not be called " OPEN_TENANT);
    if (query->error)
        return 1;
    query->devices->instance_id = server->instance_id;
    query->devices->count = min_u64(server->device_count, MAX_DEVICES);
    for (size_t i = 0; i < query->devices->count; i++) {
        const gpupool_device_info *info = server->devices[i];
        query->devices->items[i] =
            (struct device){info->device, *info->properties, info->stats->reservable_bytes};
    }
    return 1;
}

gpupool_error *devices_read(gpupool_client *client, struct devices *out)
{
    struct device_query query = {out, NULL};
    gpupool_error *error = gpupool_list_servers(client, copy_devices, &query);
    return error_first(query.error, error);
}

struct claim *node_find_claim(const struct node *node, const char *uid)
{
    INVARIANT(holds_mutex(&node->lock));
    struct claim *claim = node->claims;
    while (claim && strcmp(claim->id.uid, uid) != 0)
        claim = claim->next;
    return claim;
}

/* The pointer to a claim of the list, or with NULL the one at its end. */
static struct claim **link_to(struct node *node, const struct claim *claim)
{
    struct claim **link = &node->claims;
    while (*link != claim)
        link = &(*link)->next;
    return link;
}

void node_add_claim(struct node *node, struct claim *claim)
{
    INVARIANT(!node_find_claim(node, claim->id.uid));
    claim->next = NULL;
    *link_to(node, NULL) = claim;
    dra_counters.claims++;
}

gpupool_error *node_find_device(const struct node *node, const char *label,
                                const struct device **out)
{
    INVARIANT(holds_mutex(&node->lock));
    for (size_t i = 0; i < node->devices.count; i++) {
        if (strcmp(device_label(node->devices.items[i].properties.uuid).text, label) == 0) {
            *out = &node->devices.items[i];
            return NULL;
        }
    }
    return error_new(STATUS_NOT_FOUND, "the daemon has no device %s", label);
}

const char *node_claim_of_lease(const struct node *node, const gpupool_lease_info *lease)
{
    /* Anyone may choose a key and labels, but only an admin gives a lease a token. */
    if (!lease->has_token || strncmp(lease->key, KEY_PREFIX, strlen(KEY_PREFIX)) != 0)
        return NULL;
    const char *uid = lease->key + strlen(KEY_PREFIX);
    for (size_t i = 0; i < lease->label_count; i++)
        if (strcmp(lease->labels[i].key, DRIVER_LABEL) == 0 &&
            strcmp(lease->labels[i].value, node->options->driver_name) == 0)
            return is_uid(uid) ? uid : NULL;
    return NULL;
}

struct lease_query {
    const gpupool_lease_options *terms;
    uint64_t id;
};

static int seek_lease(const gpupool_lease_info *lease, void *state)
{
    struct lease_query *query = state;
    if (strcmp(lease->key, query->terms->key) == 0 &&
        strcmp(lease->tenant, query->terms->tenant) == 0)
        query->id = lease->id;
    return query->id != 0;
}

/* The key may be on a lease of an earlier preparation, whose end the daemon has not heard of. */
static gpupool_error *acquire_or_displace(gpupool_client *client, size_t device,
                                          const gpupool_lease_options *terms, gpupool_lease **out)
{
    gpupool_error *error = gpupool_lease_acquire(client, device, terms, out);
    if (!error_is(error, STATUS_WRONG_STATE))
        return error;
    struct lease_query query = {terms, 0};
    error_free(gpupool_list_leases(client, device, seek_lease, &query));
    if (!query.id)
        return error;
    error_free(error);
    TRY(gpupool_lease_revoke(client, device, query.id, NULL, NULL));
    return gpupool_lease_acquire(client, device, terms, out);
}

static gpupool_error *hold_share(struct node *node, const struct claim *claim, struct share *share)
{
    const struct device *device = NULL;
    TRY(node_find_device(node, device_label(share->uuid).text, &device));
    char key[sizeof KEY_PREFIX + UID_BYTES], tenant[LABEL_BYTES + UID_BYTES];
    (void)snprintf(key, sizeof key, KEY_PREFIX "%s", claim->id.uid);
    (void)snprintf(tenant, sizeof tenant, "%s/%s", claim->id.name_space, claim->namespace_uid);
    gpupool_label labels[] = {{DRIVER_LABEL, node->options->driver_name},
                              {"claim", claim->id.name}};
    gpupool_lease_options terms = {.struct_size = sizeof terms,
                                   .ttl_ms = MAX_TTL / MILLISECOND,
                                   .labels = labels,
                                   .label_count = COUNT_OF(labels),
                                   .reserve_bytes = share->bytes,
                                   .external = is_gpu(share->uuid),
                                   .tenant = tenant,
                                   .key = key,
                                   .token = claim->token};
    share->reported_at = 0;
    /* For a claim that is only being restored, such a lease may well be in use. */
    if (!claim->prepared_at)
        return gpupool_lease_acquire(node->client, device->ordinal, &terms, &share->lease);
    return acquire_or_displace(node->client, device->ordinal, &terms, &share->lease);
}

gpupool_error *node_hold_claim(struct node *node, struct claim *claim)
{
    INVARIANT(holds_mutex(&node->lock));
    /* One device's failure is no reason to give up the claim's memory on another. */
    gpupool_error *error = NULL;
    for (size_t i = 0; i < claim->share_count && !error_is_transport(error); i++)
        if (!claim->shares[i].lease)
            error = error_first(error, hold_share(node, claim, &claim->shares[i]));
    TRY(error);
    uint64_t instance_id = gpupool_lease_instance_id(claim->shares[0].lease);
    if (claim->files_instance_id != instance_id ||
        !claim_files_are_offered(node->options, claim->id.uid))
        TRY(claim_files_offer(node->options, claim));
    claim->files_instance_id = instance_id;
    return NULL;
}

gpupool_error *node_free_claim(struct node *node, const char *uid)
{
    TRY(claim_files_remove(node->options, uid));
    struct claim *claim = node_find_claim(node, uid);
    if (!claim) {
        node->needs_audit = true;
        return NULL;
    }
    for (size_t i = 0; i < claim->share_count; i++) {
        bool is_held = claim->shares[i].lease != NULL;
        gpupool_error *error = gpupool_lease_release(claim->shares[i].lease);
        if (error || !is_held)
            node->needs_audit = true;
        error_free(error);
    }
    *link_to(node, claim) = claim->next;
    dra_counters.claims--;
    free(claim);
    return NULL;
}
