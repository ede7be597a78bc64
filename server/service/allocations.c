/* MemoryService: Allocate, Free and ListAllocations. */
#include <stdlib.h>

#include "server/service/check.h"
#include "server/service/encode.h"
#include "server/service/map_socket.h"
#include "server/service/once.h"

struct allocate_call {
    struct allocate_job job;
    struct rpc_call *call;
    struct request *once;
    const PbAllocateRequest *request;
    size_t count;
    struct allocation_spec specs[]; /* The ids follow. */
};

static gpupool_error *decode_allocate(const PbAllocateRequest *request, struct allocate_call **out)
{
    size_t count = request->n_specs;
    if (count == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "the request has no specs");
    TRY(check_count("specs", count, MAX_BATCH_ITEMS));
    struct allocate_call *state =
        calloc(1, sizeof *state + count * (sizeof *state->specs + sizeof(uint64_t)));
    if (!state)
        return error_no_memory();
    *out = state;
    state->request = request;
    state->count = count;
    state->job.ids = (uint64_t *)&state->specs[count];
    for (size_t i = 0; i < count; i++)
        TRY(decode_spec(request->specs[i], &state->specs[i]));
    return NULL;
}

/* Only the ids are remembered for a repeat, which brings all the rest. */
static void add_allocated(struct rpc_call *call, const void *arguments, const void *ids,
                          struct reply *reply)
{
    const PbAllocateRequest *request = arguments;
    uint64_t lease_id = request->lease_id;
    const struct device *device = service_device_of(rpc_call_context(call), lease_id);
    PbAllocateResponse part = pb_allocate_response();
    if (request->brief) {
        part.n_allocation_ids = request->n_specs;
        part.allocation_ids = (uint64_t *)ids;
        reply_add(reply, &part);
        return;
    }
    for (size_t i = 0; i < request->n_specs; i++) {
        struct allocation_spec spec = {0};
        error_free(decode_spec(request->specs[i], &spec)); /* It has passed before. */
        PbAllocation item = encode_allocation(device, ((const uint64_t *)ids)[i], &lease_id, &spec);
        part.n_allocations = 1;
        part.allocations = (PbAllocation *[]){&item};
        reply_add(reply, &part);
    }
}

static void on_allocated(struct job *job, gpupool_error *error)
{
    struct allocate_call *state = CONTAINER_OF(job, struct allocate_call, job.job);
    struct reply reply = {0};
    struct iovec memo = {.iov_len = state->count * sizeof *state->job.ids};
    if (!error)
        add_allocated(state->call, state->request, state->job.ids, &reply);
    if (!error && state->once) {
        if ((memo.iov_base = malloc(memo.iov_len)))
            memcpy(memo.iov_base, state->job.ids, memo.iov_len);
        reply.has_failed |= !memo.iov_base;
    }
    /* Nobody will ever learn these ids. */
    if (!error && (reply.has_failed || (!state->once && rpc_call_is_cancelled(state->call))))
        device_free(state->job.device, ANYONE, state->request->lease_id, state->job.ids,
                    state->count);
    once_finish(state->call, state->once, error, &reply, memo);
    batch_destroy(&state->job.batch);
    free(state);
}

static gpupool_error *free_ids(struct rpc_call *call, uint64_t lease_id, const uint64_t *ids,
                               size_t count)
{
    struct service *service = rpc_call_context(call);
    TRY(check_count("allocation ids", count, MAX_BATCH_ITEMS));
    if (count) {
        map_sockets_sweep(service->map_sockets);
        device_free(service_device_of(service, lease_id), viewer_of(call), lease_id, ids, count);
    }
    return NULL;
}

void handle_allocate(struct rpc_call *call, const void *message)
{
    const PbAllocateRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct allocate_call *state = NULL;
    gpupool_error *error = free_ids(call, request->lease_id, request->free_allocation_ids,
                                    request->n_free_allocation_ids);
    if (!error)
        error = decode_allocate(request, &state);
    if (error)
        rpc_call_reply(call, error, NULL);
    if (error || !once_begin(call, request->request_id, request, add_allocated, &state->once)) {
        free(state);
        return;
    }

    state->call = call;
    state->job.device = service_device_of(service, request->lease_id);
    state->job.job.done = on_allocated;
    error = service_require_running(service);
    if (!error)
        error = batch_init(&state->job.batch, viewer_of(call), request->lease_id, state->specs,
                           state->count);
    if (error)
        on_allocated(&state->job.job, error);
    else
        device_allocate(&state->job);
}

void handle_free(struct rpc_call *call, const void *message)
{
    const PbFreeRequest *request = message;
    gpupool_error *error =
        free_ids(call, request->lease_id, request->allocation_ids, request->n_allocation_ids);
    PbFreeResponse reply = pb_free_response();
    rpc_call_reply(call, error, &reply);
}

static void add_listed(struct reply *reply, const struct device *device,
                       const struct allocation *allocation)
{
    uint64_t lease_ids[LISTED_HOLDERS] = {allocation->lease ? allocation->lease->id : 0};
    struct mapping_view mappings[LISTED_MAPPINGS];
    PbMapping *mapping_list[LISTED_MAPPINGS];
    const struct sharing *sharing = allocation->sharing;
    PbAllocation item = encode_held(device, allocation, lease_ids);
    item.tenant = allocation_share(allocation)->tenant->name;
    if (sharing) {
        item.orphaned = sharing->is_orphaned;
        item.name = sharing->name ? (char *)sharing->name->text : "";
        item.mapping_count = sharing->mapping_count;
        item.mappings = mapping_list;
        item.n_lease_ids = 0;
        for (const struct hold *hold = LIST_FIRST(&sharing->holds);
             hold && item.n_lease_ids < LISTED_HOLDERS; hold = LIST_NEXT(hold, in_sharing))
            lease_ids[item.n_lease_ids++] = hold->lease->id;
        for (const struct mapping *mapping = LIST_FIRST(&sharing->mappings);
             mapping && item.n_mappings < LISTED_MAPPINGS;
             mapping = LIST_NEXT(mapping, in_sharing), item.n_mappings++)
            mapping_list[item.n_mappings] = view_mapping(&mappings[item.n_mappings], mapping);
    }
    PbListAllocationsResponse part = pb_list_allocations_response();
    part.n_allocations = 1;
    part.allocations = (PbAllocation *[]){&item};
    reply_add(reply, &part);
}

static void list_allocations(struct page *page, struct device *device, const void *message)
{
    const PbListAllocationsRequest *request = message;
    struct lease *lease = lease_find(&device->books, page->viewer, request->lease_id);
    if (request->lease_id && !lease)
        return;
    for (const struct allocation *allocation;
         (allocation = lease ? allocation_after_in(lease, page->last_id)
                             : allocation_after(&device->books, page->viewer, page->last_id)) &&
         page_takes(page, allocation->id);)
        if (allocation_is_live(allocation))
            add_listed(&page->reply, device, allocation);
}

static gpupool_error *require_lease(struct device *device, const struct tenant *viewer, uint64_t id)
{
    struct lease *lease;
    gpupool_error *error = lease_require(device_lock(device), viewer, id, &lease);
    device_unlock(device);
    return error;
}

void handle_list_allocations(struct rpc_call *call, const void *message)
{
    const PbListAllocationsRequest *request = message;
    struct service *service = rpc_call_context(call);
    PbListAllocationsResponse rest = pb_list_allocations_response();
    gpupool_error *error = request->lease_id
                               ? require_lease(service_device_of(service, request->lease_id),
                                               viewer_of(call), request->lease_id)
                               : NULL;
    if (error)
        rpc_call_reply(call, error, NULL);
    else
        SERVE_PAGE(call, request, list_allocations, rest);
}
