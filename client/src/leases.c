/* Taking and ending leases. */
#include <stdlib.h>

#include "client/src/client.h"

static gpupool_error *adopt(struct server *server, const PbAcquireLeaseResponse *reply,
                            uint64_t asked_at, gpupool_lease **out)
{
    uint64_t ttl = reply->lease ? PB_NANOSECONDS(reply->lease->ttl) : 0;
    if (ttl < MIN_TTL || ttl == UINT64_MAX)
        return bad_reply(server, "has no usable lease");
    gpupool_lease *lease = malloc(sizeof *lease);
    if (!lease)
        return error_no_memory();
    *lease = (gpupool_lease){.server = server,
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

    struct request_id id = request_id_new();
    uint64_t ttl_ms = min_u64(settings.ttl_ms, UINT64_MAX / MILLISECOND);
    PbDuration ttl = pb_duration(ttl_ms ? ttl_ms * MILLISECOND : client->ttl);
    PbAcquireLeaseRequest request = pb_acquire_lease_request();
    request.device = name.text;
    request.ttl = &ttl;
    request.labels = labels.list;
    request.n_labels = labels.count;
    request.request_id = id.text;

    PbAcquireLeaseResponse *reply = NULL;
    uint64_t asked_at = monotonic_ns();
    TRY(TIDY_CALL(name.server, acquire_lease, &request, &reply));
    gpupool_error *error = adopt(name.server, reply, asked_at, out);
    if (error)
        janitor_undo(name.server, &request, reply);
    wire_free(reply);
    return error;
}

void lease_destroy(gpupool_lease *lease)
{
    for (struct block *block = LIST_FIRST(&lease->blocks), *next; block; block = next) {
        next = LIST_NEXT(block, in_lease);
        pointers_remove(&lease->server->client->pointers, block);
    }
    LIST_REMOVE(lease, in_server);
    error_free(lease->loss);
    free(lease);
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

gpupool_error *gpupool_lease_check(gpupool_lease *lease)
{
    ENTER(lease, true);
    client_lock(lease->server->client);
    gpupool_error *error = lease->loss ? error_copy(lease->loss) : NULL;
    client_unlock(lease->server->client);
    return error;
}
