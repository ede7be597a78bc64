/* LeaseService: AcquireLease. */
#include <stdlib.h>

#include "common/units.h"
#include "server/device/report.h"
#include "server/service/check.h"
#include "server/service/encode.h"
#include "server/service/map_socket.h"
#include "server/service/once.h"

struct acquire_call {
    struct job job;
    struct rpc_call *call;
    struct request *once;
    struct device *device;
    struct lease_terms terms;
    struct reply reply;
};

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

/* Finds the device and the parent. */
static gpupool_error *decode_place(struct acquire_call *state, const PbAcquireLeaseRequest *request)
{
    const struct service *service = rpc_call_context(state->call);
    uint64_t parent_id = request->parent_lease_id;
    if (parent_id && !*request->device)
        state->device = service_device_of(service, parent_id);
    else
        TRY(service_find(service, request->device, &state->device));
    if (parent_id && service_device_of(service, parent_id) != state->device)
        return error_new(STATUS_INVALID_ARGUMENT, "the parent is not a lease on device %u",
                         state->device->config.index);

    TRY(check_count("possible parents", request->n_possible_parent_ids, MAX_POSSIBLE_PARENTS));
    for (size_t i = 0; i < request->n_possible_parent_ids && !parent_id; i++)
        if (service_device_of(service, request->possible_parent_ids[i]) == state->device)
            parent_id = request->possible_parent_ids[i];
    state->terms.parent_id = parent_id;
    return NULL;
}

static gpupool_error *decode(struct acquire_call *state, const PbAcquireLeaseRequest *request)
{
    struct lease_terms *terms = &state->terms;
    TRY(decode_place(state, request));
    TRY(decode_ttl(request->ttl, &terms->ttl));
    if (request->reserve_bytes > MAX_SIZE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a reservation of %" PRIu64
                         " bytes is too large for any device; did it overflow?",
                         request->reserve_bytes);
    if (request->external && !request->reserve_bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "an external reservation needs reserve_bytes");
    if (request->reserve_bytes && terms->parent_id)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a child draws on its parent's reservation, and cannot have its own");
    if (*request->tenant || !terms->parent_id)
        TRY(service_find_tenant(state->call, request->tenant, &terms->tenant));
    if (terms->tenant && !terms->tenant->is_configured)
        return error_new(STATUS_NOT_FOUND, "tenant \"%s\" has been removed", terms->tenant->name);
    terms->viewer = viewer_of(state->call);
    terms->reserve_bytes = round_up(request->reserve_bytes, state->device->backend->granule_bytes);
    terms->is_external = request->external;
    terms->limit_bytes = request->limit_bytes;
    return decode_labels(request, &terms->labels);
}

/* A map has no order on the wire, so retries are compared by the lease that they ask for. */
static bool is_first(struct acquire_call *state, const char *request_id)
{
    const struct lease_terms *terms = &state->terms;
    struct labels_view labels;
    PbDuration ttl = pb_duration(terms->ttl);
    PbLease wanted = pb_lease();
    VIEW_LABELS(&labels, terms->labels, &wanted);
    wanted.ttl = &ttl;
    wanted.device = device_uuid(state->device);
    wanted.tenant = terms->tenant ? terms->tenant->name : "";
    wanted.reserve_bytes = terms->reserve_bytes;
    wanted.external = terms->is_external;
    wanted.limit_bytes = terms->limit_bytes;
    wanted.parent_lease_id = terms->parent_id;
    return once_begin(state->call, request_id, &wanted, NULL, &state->once);
}

/* While the server drains it grants leases, so that names can be opened, but reserves nothing. */
static gpupool_error *grant(struct job *job)
{
    struct acquire_call *state = CONTAINER_OF(job, struct acquire_call, job);
    const struct service *service = rpc_call_context(state->call);
    struct books *books = &state->device->books;
    struct lease *lease = NULL;
    if (state->terms.reserve_bytes || service->is_stopping)
        TRY(service_require_running(service));
    TRY(state->terms.reserve_bytes ? device_reserve(state->device, state->terms, &lease)
                                   : lease_acquire(books, &state->terms, &lease));

    struct lease_view view;
    PbAcquireLeaseResponse message = pb_acquire_lease_response();
    message.lease = view_lease(&view, state->device, lease);
    message.instance_id = service->instance_id;
    reply_add(&state->reply, &message);
    /* Nobody will ever learn its id. */
    if (state->reply.has_failed || (!state->once && rpc_call_is_cancelled(state->call)))
        lease_end(books, lease);
    else
        report_grant(&books->config, lease);
    return NULL;
}

static void on_granted(struct job *job, gpupool_error *error)
{
    struct acquire_call *state = CONTAINER_OF(job, struct acquire_call, job);
    /* The books may share the labels by now. */
    device_lock(state->device);
    labels_drop(state->terms.labels);
    device_unlock(state->device);
    once_finish(state->call, state->once, error, &state->reply, (struct iovec){0});
    free(state);
}

void handle_acquire_lease(struct rpc_call *call, const void *message)
{
    const PbAcquireLeaseRequest *request = message;
    struct acquire_call *state = malloc(sizeof *state);
    if (state)
        *state = (struct acquire_call){.job = {.run = grant, .done = on_granted}, .call = call};
    gpupool_error *error = state ? decode(state, request) : error_no_memory();
    if (error)
        rpc_call_reply(call, error, NULL);
    if (error || !is_first(state, request->request_id)) {
        labels_drop(state ? state->terms.labels : NULL);
        free(state);
    } else if (state->terms.reserve_bytes) {
        map_sockets_sweep(((struct service *)rpc_call_context(call))->map_sockets);
        device_submit(state->device, &state->job);
    } else {
        device_lock(state->device);
        error = grant(&state->job);
        device_unlock(state->device);
        on_granted(&state->job, error);
    }
}
