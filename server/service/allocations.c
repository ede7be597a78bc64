/* MemoryService: Allocate, Free and ListAllocations. */
#include <stdlib.h>

#include "server/service/check.h"
#include "server/service/encode.h"
#include "server/service/once.h"

struct allocate_call {
    struct allocate_job job;
    struct rpc_call *call;
    struct request *once;
    uint64_t lease_id;
    size_t count;
    struct allocation_spec specs[]; /* The ids follow. */
};

static PbAllocation encode_allocation(const struct device *device, uint64_t id, uint64_t *lease_id,
                                      const struct allocation_spec *spec)
{
    PbAllocation message = pb_allocation();
    message.id = id;
    message.size_bytes = spec->size_bytes;
    message.active_bytes = round_up(spec->size_bytes, BLOCK_UNIT_BYTES);
    message.alignment = spec->alignment;
    message.label = (char *)spec->label;
    message.heap = encode_heap(spec->heap);
    message.element_type = (char *)spec->element_type;
    message.element_size = spec->element_size;
    message.device = device_uuid(device);
    message.n_lease_ids = 1;
    message.lease_ids = lease_id;
    return message;
}

static gpupool_error *decode_spec(const PbAllocationSpec *spec, struct allocation_spec *out)
{
    if (spec->size_bytes == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "an allocation's size must not be zero");
    if (spec->size_bytes > MAX_SIZE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a size of %" PRIu64
                         " bytes is too large for any device; did it overflow?",
                         spec->size_bytes);
    if (spec->alignment && (!is_power_of_two(spec->alignment) || spec->alignment > MAX_ALIGNMENT))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "an alignment of %" PRIu64 " is not a power of two up to 2MiB",
                         spec->alignment);
    TRY(check_text("an allocation's label", spec->label, MAX_LABEL_BYTES));
    TRY(check_text("an allocation's element_type", spec->element_type, MAX_LABEL_BYTES));
    if (spec->element_size && spec->size_bytes % spec->element_size)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "%" PRIu64 " bytes are not a whole number of elements of %" PRIu64,
                         spec->size_bytes, spec->element_size);
    *out = (struct allocation_spec){.size_bytes = spec->size_bytes,
                                    .alignment = max_u64(spec->alignment, BLOCK_UNIT_BYTES),
                                    .element_size = spec->element_size,
                                    .label = spec->label,
                                    .element_type = spec->element_type};
    return decode_heap(spec->heap, &out->heap);
}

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
    state->lease_id = request->lease_id;
    state->count = count;
    state->job.ids = (uint64_t *)&state->specs[count];
    for (size_t i = 0; i < count; i++)
        TRY(decode_spec(request->specs[i], &state->specs[i]));
    return NULL;
}

static void on_allocated(struct job *job, gpupool_error *error)
{
    struct allocate_call *state = CONTAINER_OF(job, struct allocate_call, job.job);
    struct reply reply = {0};
    for (size_t i = 0; i < state->count && !error; i++) {
        PbAllocation item = encode_allocation(state->job.device, state->job.ids[i],
                                              &state->lease_id, &state->specs[i]);
        PbAllocateResponse part = pb_allocate_response();
        part.n_allocations = 1;
        part.allocations = (PbAllocation *[]){&item};
        reply_add(&reply, &part);
    }
    /* Nobody will ever learn these ids. */
    if (!error && (reply.has_failed || (!state->once && rpc_call_is_cancelled(state->call))))
        device_free(state->job.device, state->lease_id, state->job.ids, state->count);
    once_finish(state->call, state->once, error, &reply);
    batch_destroy(&state->job.batch);
    free(state);
}

void handle_allocate(struct rpc_call *call, const void *message)
{
    const PbAllocateRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct allocate_call *state = NULL;
    gpupool_error *error = decode_allocate(request, &state);
    if (error)
        rpc_call_reply(call, error, NULL);
    if (error || !once_begin(call, request->request_id, request, &state->once)) {
        free(state);
        return;
    }

    state->call = call;
    state->job.device = service_device_of(service, request->lease_id);
    state->job.job.done = on_allocated;
    error = service_require_running(service);
    if (!error)
        error = batch_init(&state->job.batch, request->lease_id, state->specs, state->count);
    if (error)
        on_allocated(&state->job.job, error);
    else
        device_allocate(&state->job);
}

void handle_free(struct rpc_call *call, const void *message)
{
    const PbFreeRequest *request = message;
    gpupool_error *error =
        check_count("allocation ids", request->n_allocation_ids, MAX_BATCH_ITEMS);
    if (!error)
        device_free(service_device_of(rpc_call_context(call), request->lease_id), request->lease_id,
                    request->allocation_ids, request->n_allocation_ids);
    PbFreeResponse reply = pb_free_response();
    rpc_call_reply(call, error, &reply);
}

static void list_allocations(struct page *page, struct device *device, const void *message)
{
    const PbListAllocationsRequest *request = message;
    struct lease *lease = lease_find(&device->books, request->lease_id);
    if (request->lease_id && !lease)
        return;
    for (struct allocation *allocation;
         (allocation = allocation_after(&device->books, lease, page->last_id)) &&
         page_takes(page, allocation->id);) {
        if (allocation->lease->ended)
            continue;
        PbAllocation item =
            encode_allocation(device, allocation->id, &allocation->lease->id, &allocation->spec);
        PbListAllocationsResponse part = pb_list_allocations_response();
        part.n_allocations = 1;
        part.allocations = (PbAllocation *[]){&item};
        reply_add(&page->reply, &part);
    }
}

static gpupool_error *require_lease(struct device *device, uint64_t id)
{
    struct lease *lease;
    gpupool_error *error = lease_require(device_lock(device), id, &lease);
    device_unlock(device);
    return error;
}

void handle_list_allocations(struct rpc_call *call, const void *message)
{
    const PbListAllocationsRequest *request = message;
    struct service *service = rpc_call_context(call);
    PbListAllocationsResponse rest = pb_list_allocations_response();
    gpupool_error *error =
        request->lease_id
            ? require_lease(service_device_of(service, request->lease_id), request->lease_id)
            : NULL;
    if (error)
        rpc_call_reply(call, error, NULL);
    else
        SERVE_PAGE(call, request, list_allocations, rest);
}
