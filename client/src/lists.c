/* Lists of leases, allocations and servers' health. */
#include <stdlib.h>

#include "client/src/client.h"

/* A server that sent the same token again would be listed for ever. */
static gpupool_error *check_progress(const struct server *server, const char *sent,
                                     const char *next)
{
    return *next && strcmp(sent, next) == 0 ? bad_reply(server, "repeats a page") : NULL;
}

static int visit_lease(const PbLease *lease, int (*visit)(const gpupool_lease_info *, void *),
                       void *context)
{
    gpupool_label labels[4 * MAX_LABELS];
    gpupool_lease_info info = {
        .struct_size = sizeof info,
        .id = lease->id,
        .ttl_ms = PB_NANOSECONDS(lease->ttl) / MILLISECOND,
        .expires_in_ms = PB_NANOSECONDS(lease->expires_in) / MILLISECOND,
        .created_at_ns = (int64_t)PB_NANOSECONDS(lease->created_at),
        .labels = labels,
        .label_count = min_u64(lease->n_labels, COUNT_OF(labels)),
        .active_bytes = lease->active_bytes,
        .requested_bytes = lease->requested_bytes,
        .allocation_count = lease->allocation_count,
    };
    for (size_t i = 0; i < info.label_count; i++)
        labels[i] = (gpupool_label){lease->labels[i]->key, lease->labels[i]->value};
    return visit(&info, context);
}

gpupool_error *gpupool_list_leases(gpupool_client *client, size_t device,
                                   int (*visit)(const gpupool_lease_info *, void *), void *context)
{
    ENTER(client, visit);
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    PbListLeasesRequest request = pb_list_leases_request();
    PbListLeasesResponse *page = NULL;
    gpupool_error *error = NULL;
    request.device = name.text;
    for (bool stop = false; !stop;) {
        PbListLeasesResponse *next = NULL;
        if (!(error = CALL(name.server, list_leases, &request, &next)))
            error = check_progress(name.server, request.page_token, next->next_page_token);
        wire_free(page);
        page = next;
        if (error)
            break;
        for (size_t i = 0; i < page->n_leases && !stop; i++)
            stop = visit_lease(page->leases[i], visit, context) != 0;
        stop |= !*(request.page_token = page->next_page_token);
    }
    wire_free(page);
    return error;
}

static int visit_allocation(const PbAllocation *allocation,
                            int (*visit)(const gpupool_allocation_info *, void *), void *context)
{
    gpupool_allocation_info info = {
        .struct_size = sizeof info,
        .id = allocation->id,
        .size_bytes = allocation->size_bytes,
        .active_bytes = allocation->active_bytes,
        .alignment = allocation->alignment,
        .label = allocation->label,
        .lease_ids = allocation->lease_ids,
        .lease_count = allocation->n_lease_ids,
    };
    return visit(&info, context);
}

gpupool_error *gpupool_list_allocations(gpupool_client *client, size_t device, uint64_t lease_id,
                                        int (*visit)(const gpupool_allocation_info *, void *),
                                        void *context)
{
    ENTER(client, visit);
    struct device_name name;
    TRY(device_resolve(client, device, &name));
    PbListAllocationsRequest request = pb_list_allocations_request();
    PbListAllocationsResponse *page = NULL;
    gpupool_error *error = NULL;
    request.device = name.text;
    request.lease_id = lease_id;
    for (bool stop = false; !stop;) {
        PbListAllocationsResponse *next = NULL;
        if (!(error = CALL(name.server, list_allocations, &request, &next)))
            error = check_progress(name.server, request.page_token, next->next_page_token);
        wire_free(page);
        page = next;
        if (error)
            break;
        for (size_t i = 0; i < page->n_allocations && !stop; i++)
            stop = visit_allocation(page->allocations[i], visit, context) != 0;
        stop |= !*(request.page_token = page->next_page_token);
    }
    wire_free(page);
    return error;
}

enum { READINESS, LIVENESS, CHECK_COUNT };

struct health_answer {
    struct rpc_stream *streams[CHECK_COUNT];
    uint32_t is_serving[CHECK_COUNT];
    gpupool_error *error;
};

static void collect_health(struct health_answer *answer, const struct rpc_unary *calls)
{
    for (size_t check = 0; check < CHECK_COUNT; check++) {
        PbHealthResponse *reply = NULL;
        gpupool_error *error = rpc_call_end(answer->streams[check], &calls[check], &reply);
        answer->error = error_first(answer->error, error);
        answer->is_serving[check] = reply && reply->status == HEALTH_STATUS(SERVING);
        wire_free(reply);
    }
}

gpupool_error *gpupool_list_health(gpupool_client *client,
                                   int (*visit)(const gpupool_health_info *, void *), void *context)
{
    ENTER(client, visit);
    struct health_answer *answers = calloc(client->server_count, sizeof *answers);
    if (!answers)
        return error_no_memory();
    PbHealthRequest requests[CHECK_COUNT];
    struct rpc_unary calls[CHECK_COUNT];
    for (size_t check = 0; check < CHECK_COUNT; check++) {
        grpc__health__v1__health_check_request__init(&requests[check]);
        requests[check].service = check == LIVENESS ? LIVENESS_SERVICE : "";
        calls[check] = (struct rpc_unary){HEALTH_CHECK_PATH, &requests[check],
                                          &grpc__health__v1__health_check_response__descriptor,
                                          client->timeout};
        for (size_t i = 0; i < client->server_count; i++)
            answers[i].streams[check] = rpc_call_begin(client->servers[i].control, &calls[check]);
    }
    for (size_t i = 0; i < client->server_count; i++)
        collect_health(&answers[i], calls);

    bool stop = false;
    for (size_t i = 0; i < client->server_count; i++) {
        const struct health_answer *answer = &answers[i];
        gpupool_health_info info = {sizeof info, client->servers[i].address.text, answer->error,
                                    !answer->error && answer->is_serving[READINESS],
                                    !answer->error && answer->is_serving[LIVENESS]};
        stop = stop || visit(&info, context) != 0;
        error_free(answer->error);
    }
    free(answers);
    return NULL;
}
