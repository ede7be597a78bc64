/* Taking, ending and revoking leases. */
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#include "client/src/api/enter.h"
#include "client/src/base/decode.h"
#include "client/src/base/encode.h"
#include "client/src/base/labels.h"
#include "client/src/base/parents.h"
#include "client/src/base/struct_size.h"
#include "client/src/calls/call.h"
#include "client/src/fleet/ordinals.h"
#include "client/src/memory/leases.h"
#include "common/rpc/credentials.h"

/* After this, a newer report is of more use than the answer to an old one. */
#define REPORT_TIMEOUT (2 * SECOND)

static gpupool_error *hash_token(const char *text, uint8_t out[SHA256_DIGEST_LENGTH])
{
    char token[MAX_TOKEN_BYTES + 1];
    TRY(token_read(text, token));
    SHA256((const uint8_t *)token, strlen(token), out);
    explicit_bzero(token, sizeof token);
    return NULL;
}

/* An older daemon passes over the fields that it does not know. */
static gpupool_error *check_understood(const struct server *server,
                                       const PbAcquireLeaseRequest *request, const PbLease *lease)
{
    bool lacks_key = request->key && *request->key && !*lease->key;
    if (lacks_key || (request->token_sha256.len && !lease->has_token))
        return error_new(STATUS_UNSUPPORTED,
                         "the server at %s is too old for a lease with a key or a token",
                         server->address->text);
    return NULL;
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
    if (!settings.reserve_bytes && !settings.parent_lease_id && !settings.key)
        TRY(parents_on(name.server, &parents));

    PbDuration ttl = pb_duration(milliseconds_or(settings.ttl_ms, client->ttl));
    PbAcquireLeaseRequest request = pb_acquire_lease_request();
    request.device = name.text;
    request.ttl = &ttl;
    request.labels = labels.list;
    request.n_labels = labels.count;
    request.reserve_bytes = settings.reserve_bytes;
    request.external = settings.external != 0;
    request.limit_bytes = settings.limit_bytes;
    request.parent_lease_id = settings.parent_lease_id;
    request.tenant = (char *)settings.tenant;
    request.possible_parent_ids = parents.ids;
    request.n_possible_parent_ids = parents.count;
    request.key = (char *)settings.key;
    uint8_t hash[SHA256_DIGEST_LENGTH];
    if (settings.token) {
        TRY(hash_token(settings.token, hash));
        request.token_sha256 = (ProtobufCBinaryData){sizeof hash, hash};
    }

    PbAcquireLeaseResponse *reply = NULL;
    uint64_t asked_at = monotonic_ns();
    TRY(CALL(name.server, acquire_lease, &request, &reply));
    gpupool_error *error = NULL;
    if (reply->lease)
        error = check_understood(name.server, &request, reply->lease);
    if (!error)
        error = lease_adopt(name.server, device, reply, asked_at, out);
    if (error)
        server_undo(name.server, &request, reply);
    wire_free(reply);
    return error;
}

gpupool_error *gpupool_lease_release(gpupool_lease *lease)
{
    if (!lease)
        return NULL;
    TRY(rpc_enter());
    return lease_release(lease);
}

gpupool_error *gpupool_lease_end(gpupool_lease *lease)
{
    ENTER(lease, true);
    return lease_end(lease);
}

gpupool_error *gpupool_lease_detach(gpupool_lease *lease)
{
    ENTER(lease, true);
    return lease_detach(lease);
}

const char *gpupool_lease_key(const gpupool_lease *lease)
{
    return lease && *lease->key ? lease->key : NULL;
}

uint64_t gpupool_lease_id(const gpupool_lease *lease)
{
    return lease ? lease->id : 0;
}

size_t gpupool_lease_device(const gpupool_lease *lease)
{
    return lease ? lease->device : 0;
}

uint64_t gpupool_lease_instance_id(const gpupool_lease *lease)
{
    return lease ? lease->instance_id : 0;
}

int gpupool_lease_has_vault(const gpupool_lease *lease)
{
    return lease && lease->server->has_vault;
}

gpupool_error *gpupool_lease_check(gpupool_lease *lease)
{
    ENTER(lease, true);
    return lease_check(lease);
}

gpupool_error *gpupool_lease_report_usage(gpupool_lease *lease, uint64_t measured_bytes,
                                          uint64_t *out_overrun_bytes)
{
    static _Atomic uint64_t report_count;
    TRY(gpupool_lease_check(lease));
    struct server *server = lease->server;
    uint64_t timeout = min_u64(server->client->timeout, REPORT_TIMEOUT);
    PbReportUsageRequest request = pb_report_usage_request();
    PbReportUsageResponse *reply = NULL;
    request.lease_id = lease->id;
    request.measured_bytes = measured_bytes;
    request.sequence = ++report_count;
    TRY(server_call(server, &UNARY(report_usage, &request, timeout), &reply));
    if (out_overrun_bytes)
        *out_overrun_bytes = reply->overrun_bytes;
    wire_free(reply);
    return NULL;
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
    gpupool_error *error = NULL;
    if (visit)
        error = visit_revocation(reply, visit, context);
    wire_free(reply);
    return error;
}
