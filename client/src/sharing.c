/* Holding others' allocations, and wrapping the caller's own memory. */
#include <unistd.h>

#include "client/src/decode.h"
#include "client/src/mapping.h"

static gpupool_pointer_info describe(const struct block *block)
{
    const struct mapping *mapping = block->mapping;
    return (gpupool_pointer_info){
        .base = block_pointer(block),
        .size_bytes = block->size_bytes,
        .allocation_id = block->allocation_id,
        .lease_id = block->lease->id,
        .device = block->lease->device,
        .heap = block->heap,
        .host_address = mapping && mapping->host_addresses ? mapping->pointer : NULL,
        .gpu_address = mapping ? mapping->gpu.address : 0,
        .cuda_ordinal = mapping && mapping->context ? mapping->gpu.ordinal : -1,
        .mappable = block->is_mappable,
        .wrapped = block->is_wrapped,
        .sealed = block->is_sealed,
    };
}

gpupool_error *gpupool_get_pointer_info(gpupool_client *client, const void *pointer,
                                        gpupool_pointer_info *out)
{
    ENTER(client, out);
    TRY(check_result(out));
    struct block *block = NULL;
    client_lock(client);
    gpupool_error *error = pointers_require_inside(&client->pointers, pointer, &block);
    if (!error)
        block->may_be_shared = true;
    gpupool_pointer_info info = error ? (gpupool_pointer_info){0} : describe(block);
    client_unlock(client);
    if (!error)
        write_result(out, &info, sizeof info);
    return error;
}

static gpupool_error *hold(struct attempt *attempt, uint64_t allocation_id, bool is_mapped,
                           void **out)
{
    gpupool_lease *lease = attempt->lease;
    PbHoldRequest request = pb_hold_request();
    PbHoldResponse *reply = NULL;
    request.lease_id = lease->id;
    request.allocation_ids = &allocation_id;
    request.n_allocation_ids = 1;
    TRY(keeper_explain(lease->server, &lease->id, 1, CALL(lease->server, hold, &request, &reply)));
    gpupool_error *error = reply->n_allocations == 1
                               ? blocks_adopt(lease, reply->allocations, 1, is_mapped, attempt, out)
                               : bad_reply(lease->server, "has the wrong number of allocations");
    wire_free(reply);
    return error;
}

gpupool_error *gpupool_hold(gpupool_lease *lease, uint64_t allocation_id,
                            const gpupool_hold_options *options, void **out)
{
    ENTER(lease, out);
    gpupool_hold_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    TRY(gpupool_lease_check(lease));

    struct attempt attempt = {.lease = lease};
    gpupool_error *error;
    do {
        attempt_begin(&attempt);
        error = hold(&attempt, allocation_id, settings.mapped, out);
    } while (attempt_end(&attempt, error));
    return error;
}

gpupool_error *gpupool_wrap(gpupool_lease *lease, int descriptor, size_t size,
                            const gpupool_alloc_options *options, void **out)
{
    ENTER(lease, out);
    gpupool_alloc_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    TRY(gpupool_lease_check(lease));
    if (descriptor < 0)
        return error_new(STATUS_INVALID_ARGUMENT, "%d is not an open descriptor", descriptor);

    PbAllocationSpec spec = encode_spec(size, &settings);
    PbCreateMapTicketRequest request = pb_create_map_ticket_request();
    struct map_answer answer;
    request.lease_id = lease->id;
    request.wrap = &spec;
    TRY(map_socket_call(lease->server, &request, descriptor, &answer));

    PbAllocation allocation = pb_allocation();
    allocation.id = answer.reply->allocation_id;
    allocation.size_bytes = size;
    allocation.alignment = max_u64(spec.alignment, BLOCK_UNIT_BYTES);
    allocation.label = spec.label ? spec.label : "";
    allocation.heap = encode_heap(settings.heap ? settings.heap : GPUPOOL_HEAP_DEVICE);
    allocation.element_type = spec.element_type ? spec.element_type : "";
    allocation.element_size = spec.element_size;
    allocation.wrapped = true;
    close(answer.connection);
    if (answer.descriptor >= 0)
        close(answer.descriptor);
    wire_free(answer.reply);
    return blocks_adopt(lease, (PbAllocation *[]){&allocation}, 1, false, NULL, out);
}
