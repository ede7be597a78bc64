/* LeaseService. */
#include <stdlib.h>

#include "common/units.h"
#include "server/service/check.h"
#include "server/service/encode.h"
#include "server/service/once.h"

static gpupool_error *decode_ttl(const PbDuration *duration, uint64_t *out)
{
    uint64_t ttl = PB_NANOSECONDS(duration);
    if (ttl && (ttl < MIN_TTL || ttl > MAX_TTL))
        return error_new(STATUS_INVALID_ARGUMENT, "the ttl must be from %s to %s",
                         format_duration(MIN_TTL).text, format_duration(MAX_TTL).text);
    *out = ttl ? ttl : DEFAULT_TTL;
    return NULL;
}

static gpupool_error *decode_labels(const PbAcquireLeaseRequest *request, struct labels **out)
{
    struct label items[MAX_LABELS];
    TRY(check_count("labels", request->n_labels, MAX_LABELS));
    for (size_t i = 0; i < request->n_labels; i++) {
        items[i] = (struct label){request->labels[i]->key, request->labels[i]->value};
        if (!*items[i].key)
            return error_new(STATUS_INVALID_ARGUMENT, "a label has an empty key");
        TRY(check_text("a label's key", items[i].key, MAX_LABEL_BYTES));
        TRY(check_text("a label's value", items[i].value, MAX_LABEL_BYTES));
    }
    *out = labels_new(items, request->n_labels);
    return *out ? NULL : error_no_memory();
}

/* Takes the labels. */
static gpupool_error *grant(struct service *service, struct device *device, uint64_t ttl,
                            struct labels *labels, struct reply *reply)
{
    struct lease *lease = NULL;
    struct books *books = device_lock(device);
    gpupool_error *error = service_require_running(service);
    if (!error)
        error = lease_acquire(books, ttl, labels, &lease);
    if (error) {
        labels_drop(labels);
    } else {
        struct lease_view view;
        PbAcquireLeaseResponse message = pb_acquire_lease_response();
        message.lease = view_lease(&view, device, lease);
        message.instance_id = service->instance_id;
        reply_add(reply, &message);
        if (reply->has_failed)
            lease_end(books, lease);
    }
    device_unlock(device);
    return error;
}

void handle_acquire_lease(struct rpc_call *call, const void *message)
{
    const PbAcquireLeaseRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct device *device = NULL;
    struct labels *labels = NULL;
    uint64_t ttl = 0;
    gpupool_error *error = service_find(service, request->device, &device);
    if (!error)
        error = decode_ttl(request->ttl, &ttl);
    if (!error)
        error = decode_labels(request, &labels);
    if (error) {
        rpc_call_reply(call, error, NULL);
        return;
    }

    /* A map has no order on the wire, so retries are compared by the lease that they ask for. */
    struct lease_view wanted;
    wanted.message = pb_lease();
    VIEW_LABELS(&wanted.labels, labels, &wanted.message);
    wanted.ttl = pb_duration(ttl);
    wanted.message.ttl = &wanted.ttl;
    wanted.message.device = device_uuid(device);

    struct request *once;
    struct reply reply = {0};
    if (once_begin(call, request->request_id, &wanted.message, &once))
        once_finish(call, once, grant(service, device, ttl, labels, &reply), &reply);
    else
        labels_drop(labels);
}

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
        struct lease *lease = lease_find(books, request->lease_ids[i]);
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
    struct device *device = service_device_of(rpc_call_context(call), request->lease_id);
    struct books *books = device_lock(device);
    struct lease *lease = lease_find(books, request->lease_id);
    if (lease)
        lease_end(books, lease);
    device_unlock(device);
    PbReleaseLeaseResponse reply = pb_release_lease_response();
    rpc_call_reply(call, NULL, &reply);
}

static void list_leases(struct page *page, struct device *device, const void *request)
{
    (void)request;
    for (struct lease *lease;
         (lease = lease_after(&device->books, page->last_id)) && page_takes(page, lease->id);) {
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
