/* Holding others' allocations, and wrapping the caller's own memory. */
#include "client/src/api/enter.h"
#include "client/src/base/encode.h"
#include "client/src/base/struct_size.h"
#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"
#include "client/src/memory/blocks.h"
#include "client/src/memory/leases.h"
#include "client/src/memory/map_socket.h"

static gpupool_pointer_info describe(const struct block *block)
{
    gpupool_pointer_info info = {
        .base = block_pointer(block),
        .size_bytes = block->size_bytes,
        .allocation_id = block->allocation_id,
        .lease_id = block->lease->id,
        .device = block->lease->device,
        .heap = block->heap,
        .cuda_ordinal = -1,
        .mappable = block->is_mappable,
        .wrapped = block->is_wrapped,
        .sealed = block->is_sealed,
    };
    const struct mapping *mapping = block->mapping;
    if (!mapping)
        return info;
    info.gpu_address = mapping->gpu.address;
    if (mapping->host_addresses)
        info.host_address = mapping->pointer;
    if (mapping->context)
        info.cuda_ordinal = mapping->gpu.ordinal;
    return info;
}

gpupool_error *gpupool_get_pointer_info(gpupool_client *client, const void *pointer,
                                        gpupool_pointer_info *out)
{
    ENTER(client, out);
    TRY(check_result(out));
    struct block *block = NULL;
    client_lock(client);
    gpupool_error *error = pointers_require_inside(&client->pointers, pointer, &block);
    gpupool_pointer_info info = {0};
    if (!error) {
        block->may_be_shared = true;
        info = describe(block);
    }
    client_unlock(client);
    if (!error)
        write_result(out, &info, sizeof info);
    return error;
}

gpupool_error *gpupool_hold(gpupool_lease *lease, uint64_t allocation_id,
                            const gpupool_hold_options *options, void **out)
{
    ENTER(lease, out);
    gpupool_hold_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    TRY(lease_check(lease));

    struct server *server = lease->server;
    PbHoldRequest request = pb_hold_request();
    PbHoldResponse *reply = NULL;
    request.lease_id = lease->id;
    request.allocation_ids = &allocation_id;
    request.n_allocation_ids = 1;
    uint64_t ended_frees = server->ended_frees;
    TRY(explain_lost_lease(server, &lease->id, 1, CALL(server, hold, &request, &reply)));
    gpupool_error *error;
    if (reply->n_allocations == 1) {
        error = blocks_adopt_held(lease, reply->allocations, 1, settings.mapped, ended_frees, out);
    } else {
        error = bad_reply(server, "has the wrong number of allocations");
        server_undo(server, &request, reply);
    }
    wire_free(reply);
    return error;
}

gpupool_error *gpupool_wrap(gpupool_lease *lease, int descriptor, size_t size,
                            const gpupool_alloc_options *options, void **out)
{
    ENTER(lease, out);
    gpupool_alloc_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    TRY(lease_check(lease));
    if (descriptor < 0)
        return error_new(STATUS_INVALID_ARGUMENT, "%d is not an open descriptor", descriptor);

    PbAllocationSpec spec = encode_spec(size, &settings);
    PbCreateMapTicketRequest request = pb_create_map_ticket_request();
    struct map_answer answer;
    request.lease_id = lease->id;
    request.wrap = &spec;
    TRY(map_socket_call(lease->server, &request, descriptor, &answer));

    PbAllocation allocation = allocation_from_spec(&spec, answer.reply->allocation_id);
    allocation.mappable = false;
    allocation.wrapped = true;
    map_answer_clear(&answer);
    return blocks_adopt(lease, (PbAllocation *[]){&allocation}, 1, false, out);
}
