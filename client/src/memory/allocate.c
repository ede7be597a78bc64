#include "client/src/memory/allocate.h"

#include <stdlib.h>

#include "client/src/base/claims.h"
#include "client/src/base/encode.h"
#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"
#include "client/src/memory/blocks.h"
#include "client/src/memory/leases.h"
#include "client/src/memory/map_socket.h"

/* One Allocate call, in one piece of host memory. A size of zero has no spec. */
struct batch {
    PbAllocateRequest request;
    PbAllocation **allocations;
    void **pointers;
    struct {
        PbAllocationSpec spec;
        PbAllocation allocation;
    } items[]; /* The request's list of specs and the two lists above follow. */
};

static struct batch *batch_new(const gpupool_lease *lease, const size_t *sizes, size_t count,
                               const gpupool_alloc_options *options)
{
    INVARIANT(count <= MAX_BATCH_ITEMS);
    struct batch *batch =
        malloc(sizeof *batch + count * (sizeof *batch->items + 3 * sizeof(void *)));
    if (!batch)
        return NULL;
    batch->request = pb_allocate_request();
    batch->request.lease_id = lease->id;
    batch->request.brief = true;
    batch->request.specs = (void *)&batch->items[count];
    batch->allocations = (void *)&batch->request.specs[count];
    batch->pointers = (void *)&batch->allocations[count];
    for (size_t i = 0; i < count; i++) {
        if (sizes[i] == 0)
            continue;
        size_t at = batch->request.n_specs++;
        batch->items[at].spec = encode_spec(sizes[i], options);
        batch->request.specs[at] = &batch->items[at].spec;
        batch->allocations[at] = &batch->items[at].allocation;
    }
    return batch;
}

static gpupool_error *allocate_batch(gpupool_lease *lease, struct batch *batch, bool is_mapped)
{
    struct server *server = lease->server;
    PbAllocateResponse *reply = NULL;
    mappings_finish_closing();
    TRY(lease_check(lease));
    if (is_mapped)
        TRY(map_socket_require_local(server));
    gpupool_error *error = server_allocate(server, &batch->request, &reply);
    if (error)
        return explain_lost_lease(server, &lease->id, 1, error);
    size_t count = batch->request.n_specs;
    if (reply->n_allocation_ids == count) {
        for (size_t i = 0; i < count; i++)
            *batch->allocations[i] =
                allocation_from_spec(batch->request.specs[i], reply->allocation_ids[i]);
        error = blocks_adopt(lease, batch->allocations, count, is_mapped, batch->pointers);
    } else {
        error = bad_reply(server, "has the wrong number of allocations");
        server_undo(server, &batch->request, reply);
    }
    wire_free(reply);
    return error;
}

gpupool_error *allocate_blocks(gpupool_lease *lease, const size_t *sizes, size_t count,
                               const gpupool_alloc_options *options, void **out)
{
    struct batch *batch = batch_new(lease, sizes, count, options);
    if (!batch)
        return error_no_memory();
    gpupool_error *error = NULL;
    if (batch->request.n_specs)
        error = allocate_batch(lease, batch, options->mapped);
    for (size_t i = 0, next = 0; i < count && !error; i++) {
        if (sizes[i])
            out[i] = batch->pointers[next++];
        else
            out[i] = NULL;
    }
    free(batch);
    return error;
}

/* *out is the change for the caller to make, if this free needs a call now. */
static gpupool_error *begin_free(const struct block *block, struct change **out)
{
    gpupool_lease *lease = block->lease;
    struct server *server = lease->server;
    uint64_t id = block->allocation_id;
    struct targets targets = {EFFECT_FREE, {&lease->id, 1}, {&id, 1}, NULL};
    *out = NULL;
    if (lease->loss || claims_have(lease, id))
        return NULL;
    /* Others may be waiting for such memory: its other holders, its mappers or its owner. */
    bool is_urgent = block->may_be_shared || block->is_mappable || block->is_wrapped;
    /* Every call waits for the waiting frees, so none of those may have to wait itself. */
    bool is_held_up = changes_first_in_the_way(server, &targets) != NULL;
    if (!is_urgent && !is_held_up && server_free_later(server, lease->id, id))
        return NULL;

    gpupool_error *error = change_begin(server, &targets, out);
    if (error && server_free_later(server, lease->id, id)) {
        error_free(error); /* Waiting takes no host memory. */
        return NULL;
    }
    if (!error && !is_urgent && is_held_up) {
        server_give_up_later(server, *out);
        *out = NULL;
    }
    return error;
}

/* What is left to do without the lock, once a block has gone. */
struct freeing {
    struct server *server; /* NULL if the block stays. */
    struct mapping *mapping;
    struct change *change;
};

static gpupool_error *lower_count(gpupool_client *client, const void *pointer,
                                  enum pointer_rule rule, struct freeing *out)
{
    INVARIANT(client_is_locked(client));
    struct block *block = NULL;
    TRY(pointers_require_inside(&client->pointers, pointer, &block));
    if (rule == AT_START_OF_BLOCK && pointer != block_pointer(block))
        return error_new(STATUS_INVALID_POINTER, "%p is inside the allocation at %p; free that",
                         pointer, block_pointer(block));
    INVARIANT(block->count > 0);
    if (block->count > 1) {
        block->count--;
        return NULL;
    }
    TRY(begin_free(block, &out->change));
    out->server = block->lease->server;
    out->mapping = block_drop(block);
    return NULL;
}

gpupool_error *decrement_block(gpupool_client *client, const void *pointer, enum pointer_rule rule)
{
    if (!pointer)
        return NULL;
    struct freeing freeing = {0};
    client_lock(client);
    gpupool_error *error = lower_count(client, pointer, rule, &freeing);
    client_unlock(client);
    if (!freeing.server)
        return error;
    mappings_finish_closing();
    mapping_close(freeing.mapping);
    if (!freeing.change)
        return NULL;
    return server_give_up(freeing.server, freeing.change);
}
