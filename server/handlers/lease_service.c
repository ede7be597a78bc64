/* The handlers of LeaseService. */
#include "server/handlers/decode.h"
#include "server/handlers/encode.h"
#include "server/handlers/handlers.h"
#include "server/node/acquire.h"
#include "server/node/leases.h"

static void add_acquired(struct reply *reply, const struct lease_info *lease,
                         const struct node *node)
{
    struct lease_view view;
    PbAcquireLeaseResponse response = pb_acquire_lease_response();
    response.lease = view_lease(&view, lease);
    response.instance_id = node->instance_id;
    response.has_vault = node->deposits != NULL;
    reply_add(reply, &response);
}

void handle_acquire_lease(const struct caller *caller, const void *message)
{
    const PbAcquireLeaseRequest *request = message;
    struct label labels[MAX_LABELS];
    for (size_t i = 0; i < min_u64(request->n_labels, MAX_LABELS); i++)
        labels[i] = (struct label){request->labels[i]->key, request->labels[i]->value};
    struct acquire_request decoded = {
        .request_id = request->request_id,
        .device = request->device,
        .tenant = request->tenant,
        .key = request->key,
        .token_hash = {request->token_sha256.data, request->token_sha256.len},
        .ttl = PB_NANOSECONDS(request->ttl),
        .reserve_bytes = request->reserve_bytes,
        .limit_bytes = request->limit_bytes,
        .is_external = request->external,
        .parent_id = request->parent_lease_id,
        .possible_parent_ids = request->possible_parent_ids,
        .possible_parent_count = request->n_possible_parent_ids,
        .labels = labels,
        .label_count = request->n_labels,
        .add_lease = add_acquired,
    };
    node_acquire_lease(caller, &decoded);
}

void handle_renew_leases(const struct caller *caller, const void *message)
{
    const PbRenewLeasesRequest *request = message;
    uint64_t lost_ids[MAX_BATCH_ITEMS];
    PbRenewLeasesResponse response = pb_renew_leases_response();
    response.lost_lease_ids = lost_ids;
    response.instance_id = caller->node->instance_id;
    response.has_vault = caller->node->deposits != NULL;
    gpupool_error *error = node_renew_leases(caller, request->lease_ids, request->n_lease_ids,
                                             lost_ids, &response.n_lost_lease_ids);
    caller_reply(caller, error, &response);
}

void handle_report_usage(const struct caller *caller, const void *message)
{
    const PbReportUsageRequest *request = message;
    PbReportUsageResponse response = pb_report_usage_response();
    gpupool_error *error = node_report_usage(caller, request->lease_id, request->measured_bytes,
                                             request->sequence, &response.overrun_bytes);
    caller_reply(caller, error, &response);
}

void handle_release_lease(const struct caller *caller, const void *message)
{
    const PbReleaseLeaseRequest *request = message;
    caller_finish(caller, node_release_lease(caller, request->lease_id), NULL);
}

static void add_mapping(struct reply *reply, const struct mapping_info *mapping)
{
    struct mapping_view view;
    PbRevokeLeaseResponse response = pb_revoke_lease_response();
    response.n_mappings = 1;
    response.mappings = (PbMapping *[]){view_mapping(&view, mapping)};
    reply_add(reply, &response);
}

static void add_revocation(struct reply *reply, const struct revocation *revocation)
{
    PbRevokeLeaseResponse response = pb_revoke_lease_response();
    response.held_bytes = revocation->held_bytes;
    response.mapping_count = revocation->mapping_count;
    response.mapped_bytes = revocation->mapped_bytes;
    reply_add(reply, &response);
}

void handle_revoke_lease(const struct caller *caller, const void *message)
{
    const PbRevokeLeaseRequest *request = message;
    struct reply reply = {0};
    struct revoke_visitors visitors = {add_mapping, add_revocation};
    caller_finish(caller, node_revoke_lease(caller, request->lease_id, visitors, &reply), &reply);
}

static void add_listed(struct reply *reply, const struct lease_info *lease)
{
    struct lease_view view;
    PbListLeasesResponse response = pb_list_leases_response();
    response.n_leases = 1;
    response.leases = (PbLease *[]){view_lease(&view, lease)};
    reply_add(reply, &response);
}

DEFINE_ADD_TOKEN(add_token, ListLeases, list_leases)

void handle_list_leases(const struct caller *caller, const void *message)
{
    const PbListLeasesRequest *request = message;
    node_list_leases(caller, DECODE_PAGE(request, add_token), add_listed);
}
