/* LeaseService, apart from AcquireLease. */
#include "server/service/check.h"
#include "server/service/encode.h"
#include "server/service/map_socket.h"
#include "server/service/reply.h"

#define MAX_LISTED_MAPPING_BYTES MIB

void handle_renew_leases(struct rpc_call *call, const void *message)
{
    const PbRenewLeasesRequest *request = message;
    struct service *service = rpc_call_context(call);
    uint64_t lost[MAX_BATCH_ITEMS];
    PbRenewLeasesResponse reply = pb_renew_leases_response();
    reply.lost_lease_ids = lost;
    reply.instance_id = service->instance_id;

    gpupool_error *error = check_count("lease ids", request->n_lease_ids, MAX_BATCH_ITEMS);
    for (size_t i = 0; i < request->n_lease_ids && !error; i++) {
        struct device *device = service_device_of(service, request->lease_ids[i]);
        struct books *books = device_lock(device);
        struct lease *lease = lease_find(books, viewer_of(call), request->lease_ids[i]);
        if (lease)
            lease_renew(books, lease);
        else
            lost[reply.n_lost_lease_ids++] = request->lease_ids[i];
        device_unlock(device);
    }
    rpc_call_reply(call, error, &reply);
}

void handle_release_lease(struct rpc_call *call, const void *message)
{
    const PbReleaseLeaseRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct device *device = service_device_of(service, request->lease_id);
    map_sockets_sweep(service->map_sockets);
    struct books *books = device_lock(device);
    struct lease *lease = lease_find(books, viewer_of(call), request->lease_id);
    if (lease)
        lease_end(books, lease);
    device_unlock(device);
    PbReleaseLeaseResponse reply = pb_release_lease_response();
    rpc_call_reply(call, NULL, &reply);
}

static bool is_made_by(const struct mapping *mapping, uint64_t lease_id)
{
    return mapping->lease_id == lease_id || mapping->parent_lease_id == lease_id;
}

/* So that memory which several children map counts once. */
static bool is_last_made_by(const struct mapping *mapping, uint64_t lease_id)
{
    while ((mapping = LIST_NEXT(mapping, in_sharing)))
        if (is_made_by(mapping, lease_id))
            return false;
    return true;
}

static gpupool_error *revoke_lease(struct books *books, struct rpc_call *call, uint64_t id,
                                   struct reply *reply)
{
    struct lease *lease = NULL;
    TRY(lease_require(books, viewer_of(call), id, &lease));
    PbRevokeLeaseResponse rest = pb_revoke_lease_response();
    rest.held_bytes = lease->held_bytes;
    lease_lose(books, lease, LEASE_REVOKED,
               error_new(STATUS_LEASE_LOST, "it was revoked by an admin"));

    const struct mapping *mapping;
    LIST_FOREACH (mapping, &books->mappings, in_books) {
        if (!is_made_by(mapping, id))
            continue;
        rest.mapping_count++;
        rest.mapped_bytes += is_last_made_by(mapping, id) ? mapping->allocation->block.size : 0;
        struct mapping_view view;
        PbRevokeLeaseResponse part = pb_revoke_lease_response();
        part.n_mappings = reply->size < MAX_LISTED_MAPPING_BYTES;
        part.mappings = (PbMapping *[]){view_mapping(&view, mapping)};
        reply_add(reply, &part);
    }
    reply_add(reply, &rest);
    return NULL;
}

void handle_revoke_lease(struct rpc_call *call, const void *message)
{
    const PbRevokeLeaseRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct device *device = service_device_of(service, request->lease_id);
    struct reply reply = {0};
    map_sockets_sweep(service->map_sockets);
    gpupool_error *error = revoke_lease(device_lock(device), call, request->lease_id, &reply);
    device_unlock(device);
    reply_send(call, error, &reply);
}

static void list_leases(struct page *page, struct device *device, const void *request)
{
    (void)request;
    for (struct lease *lease; (lease = lease_after(&device->books, page->viewer, page->last_id)) &&
                              page_takes(page, lease->id);) {
        struct lease_view view;
        PbListLeasesResponse part = pb_list_leases_response();
        part.n_leases = 1;
        part.leases = (PbLease *[]){view_lease(&view, device, lease)};
        reply_add(&page->reply, &part);
    }
}

void handle_list_leases(struct rpc_call *call, const void *message)
{
    const PbListLeasesRequest *request = message;
    PbListLeasesResponse rest = pb_list_leases_response();
    SERVE_PAGE(call, request, list_leases, rest);
}
