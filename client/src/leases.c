/* Taking and ending leases. */
#include <stdlib.h>

#include "client/src/decode.h"
#include "client/src/mapping.h"
#include "client/src/parents.h"

static gpupool_error *adopt(struct server *server, size_t device,
                            const PbAcquireLeaseResponse *reply, uint64_t asked_at,
                            gpupool_lease **out)
{
    uint64_t ttl = reply->lease ? PB_NANOSECONDS(reply->lease->ttl) : 0;
    if (ttl < MIN_TTL || ttl == UINT64_MAX)
        return bad_reply(server, "has no usable lease");
    gpupool_lease *lease = malloc(sizeof *lease);
    if (!lease)
        return error_no_memory();
    *lease = (gpupool_lease){.server = server,
                             .device = device,
                             .id = reply->lease->id,
                             .instance_id = reply->instance_id,
                             .ttl = ttl,
                             .renewed_at = asked_at};
    client_lock(server->client);
    LIST_INSERT_HEAD(&server->leases, lease, in_server);
    gpupool_error *error = keeper_watch(lease);
    if (error)
        lease_destroy(lease);
    else
        *out = lease;
    client_unlock(server->client);
    return error;
}

gpupool_error *gpupool_lease_acquire(gpupool_client *client, size_t device,
                                     const gpupool_lease_options *options, gpupool_lease **out)
{
    ENTER(client, out);
    gpupool_lease_options settings;
    struct label_list labels;
    struct device_name name;
    TRY(read_options(options, &settings, sizeof settings));
    TRY(labels_merge(client->labels, settings.labels, settings.label_count, &labels));
    TRY(device_resolve(client, device, &name));
    struct parents parents = {.count = 0};
    if (!settings.reserve_bytes && !settings.parent_lease_id)
        TRY(parents_on(name.server, &parents));

    struct request_id id = request_id_new();
    PbDuration ttl =
        pb_duration(settings.ttl_ms ? from_milliseconds(settings.ttl_ms) : client->ttl);
    PbAcquireLeaseRequest request = pb_acquire_lease_request();
    request.device = name.text;
    request.ttl = &ttl;
    request.labels = labels.list;
    request.n_labels = labels.count;
    request.request_id = id.text;
    request.reserve_bytes = settings.reserve_bytes;
    request.external = settings.external != 0;
    request.limit_bytes = settings.limit_bytes;
    request.parent_lease_id = settings.parent_lease_id;
    request.tenant = (char *)settings.tenant;
    request.possible_parent_ids = parents.ids;
    request.n_possible_parent_ids = parents.count;

    PbAcquireLeaseResponse *reply = NULL;
    uint64_t asked_at = monotonic_ns();
    TRY(TIDY_CALL(name.server, acquire_lease, &request, &reply));
    gpupool_error *error = adopt(name.server, device, reply, asked_at, out);
    if (error)
        janitor_undo(name.server, &request, reply);
    wire_free(reply);
    return error;
}

void lease_destroy(gpupool_lease *lease)
{
    gpupool_client *client = lease->server->client;
    SLIST_HEAD(, mapping) mappings = {NULL};
    for (struct block *block = LIST_FIRST(&lease->blocks), *next; block; block = next) {
        next = LIST_NEXT(block, in_lease);
        struct mapping *mapping = block_drop(block);
        if (mapping)
            SLIST_INSERT_HEAD(&mappings, mapping, in_list);
    }
    frees_forget(lease->server, lease->id);
    LIST_REMOVE(lease, in_server);
    error_free(lease->loss);
    free(lease);
    if (SLIST_EMPTY(&mappings))
        return;

    /* Unmapping waits for the GPU, which must not hold up the renewals of other leases. */
    client_unlock(client);
    for (struct mapping *mapping; (mapping = SLIST_FIRST(&mappings)); mapping_close(mapping))
        SLIST_REMOVE_HEAD(&mappings, in_list);
    client_lock(client);
}

gpupool_error *gpupool_lease_release(gpupool_lease *lease)
{
    if (!lease)
        return NULL;
    TRY(rpc_enter());
    struct server *server = lease->server;
    PbReleaseLeaseRequest request = pb_release_lease_request();
    request.lease_id = lease->id;
    client_lock(server->client);
    bool is_lost = lease->loss != NULL;
    lease_destroy(lease);
    client_unlock(server->client);
    return is_lost ? NULL : TIDY_CALL(server, release_lease, &request, NULL);
}

uint64_t gpupool_lease_id(const gpupool_lease *lease)
{
    return lease ? lease->id : 0;
}

size_t gpupool_lease_device(const gpupool_lease *lease)
{
    return lease ? lease->device : 0;
}

gpupool_error *gpupool_lease_check(gpupool_lease *lease)
{
    ENTER(lease, true);
    client_lock(lease->server->client);
    gpupool_error *error = lease->loss ? error_copy(lease->loss) : NULL;
    client_unlock(lease->server->client);
    return error;
}

static gpupool_error *visit_revocation(const PbRevokeLeaseResponse *reply,
                                       int (*visit)(const gpupool_revocation_info *, void *),
                                       void *context)
{
    struct mapping_view *views = calloc(reply->n_mappings + 1, sizeof *views + sizeof(void *));
    if (!views)
        return error_no_memory();
    const gpupool_mapping_info **list = (void *)&views[reply->n_mappings];
    for (size_t i = 0; i < reply->n_mappings; i++)
        list[i] = view_mapping(&views[i], reply->mappings[i]);
    gpupool_revocation_info info = {
        sizeof info, reply->held_bytes, reply->mapped_bytes, reply->mapping_count,
        list,        reply->n_mappings};
    visit(&info, context);
    free(views);
    return NULL;
}

gpupool_error *gpupool_lease_revoke(gpupool_client *client, size_t device, uint64_t lease_id,
                                    int (*visit)(const gpupool_revocation_info *, void *),
                                    void *context)
{
    ENTER(client, true);
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    PbRevokeLeaseRequest request = pb_revoke_lease_request();
    PbRevokeLeaseResponse *reply = NULL;
    request.lease_id = lease_id;
    TRY(CALL(name.server, revoke_lease, &request, &reply));
    gpupool_error *error = visit ? visit_revocation(reply, visit, context) : NULL;
    wire_free(reply);
    return error;
}
