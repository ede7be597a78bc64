/* Allocating and freeing. */
#include <stdlib.h>

#include "client/src/decode.h"
#include "client/src/mapping.h"

/* One Allocate call. A size of zero has no spec. */
struct order {
    PbAllocateRequest request;
    struct request_id id;
    PbAllocation **allocations;
    void **pointers;
    struct item {
        PbAllocationSpec spec;
        PbAllocation allocation;
    } items[]; /* The three lists follow. */
};

static struct order *order_new(const gpupool_lease *lease, const size_t *sizes, size_t count,
                               const gpupool_alloc_options *options)
{
    struct order *order =
        malloc(sizeof *order + count * (sizeof *order->items + 3 * sizeof(void *)));
    if (!order)
        return NULL;
    order->id = request_id_new();
    order->request = pb_allocate_request();
    order->request.lease_id = lease->id;
    order->request.request_id = order->id.text;
    order->request.brief = true;
    order->request.specs = (void *)&order->items[count];
    order->allocations = (void *)&order->request.specs[count];
    order->pointers = (void *)&order->allocations[count];
    for (size_t i = 0; i < count; i++) {
        if (sizes[i] == 0)
            continue;
        size_t at = order->request.n_specs++;
        *(order->request.specs[at] = &order->items[at].spec) = encode_spec(sizes[i], options);
        order->allocations[at] = &order->items[at].allocation;
    }
    return order;
}

/* The same lease's waiting frees ride along. */
static gpupool_error *call_allocate(struct server *server, PbAllocateRequest request,
                                    PbAllocateResponse **out)
{
    struct frees frees;
    frees_peek(server, &frees);
    if (frees.count == 0 || frees.lease_id != request.lease_id)
        return TIDY_CALL(server, allocate, &request, out);
    request.free_allocation_ids = frees.ids;
    request.n_free_allocation_ids = frees.count;
    TRY(janitor_call(server, &UNARY(allocate, &request, server->client->timeout), out));
    frees_confirm(server, &frees);
    return NULL;
}

/* What a brief reply leaves out. */
static PbAllocation allocation_from(const PbAllocationSpec *spec, uint64_t id)
{
    PbAllocation allocation = pb_allocation();
    allocation.id = id;
    allocation.size_bytes = spec->size_bytes;
    allocation.alignment = max_u64(spec->alignment, BLOCK_UNIT_BYTES);
    allocation.heap = spec->heap ? spec->heap : encode_heap(GPUPOOL_HEAP_DEVICE);
    allocation.label = spec->label ? spec->label : "";
    allocation.element_type = spec->element_type ? spec->element_type : "";
    allocation.element_size = spec->element_size;
    allocation.mappable = spec->mappable;
    return allocation;
}

static gpupool_error *place_order(gpupool_lease *lease, struct order *order, bool is_mapped)
{
    struct server *server = lease->server;
    PbAllocateResponse *reply = NULL;
    TRY(gpupool_lease_check(lease));
    if (is_mapped)
        TRY(map_socket_require_local(server));
    TRY(keeper_explain(server, &lease->id, 1, call_allocate(server, order->request, &reply)));
    gpupool_error *error = NULL;
    size_t count = order->request.n_specs;
    if (reply->n_allocation_ids == count) {
        for (size_t i = 0; i < count; i++)
            *order->allocations[i] =
                allocation_from(order->request.specs[i], reply->allocation_ids[i]);
        error = blocks_adopt(lease, order->allocations, count, is_mapped, NULL, order->pointers);
    } else {
        error = bad_reply(server, "has the wrong number of allocations");
        janitor_undo(server, &order->request, reply);
    }
    wire_free(reply);
    return error;
}

gpupool_error *gpupool_alloc_many(gpupool_lease *lease, const size_t *sizes, size_t count,
                                  const gpupool_alloc_options *options, void **out)
{
    ENTER(lease, count == 0 || (sizes && out));
    gpupool_alloc_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    if (count > MAX_BATCH_ITEMS)
        return error_new(STATUS_INVALID_ARGUMENT, "a batch of %zu is past the limit of %d", count,
                         MAX_BATCH_ITEMS);
    struct order *order = order_new(lease, sizes, count, &settings);
    if (!order)
        return error_no_memory();
    gpupool_error *error =
        order->request.n_specs ? place_order(lease, order, settings.mapped) : NULL;
    for (size_t i = 0, next = 0; i < count && !error; i++)
        out[i] = sizes[i] ? order->pointers[next++] : NULL;
    free(order);
    return error;
}

gpupool_error *gpupool_alloc(gpupool_lease *lease, size_t size,
                             const gpupool_alloc_options *options, void **out)
{
    ENTER(lease, out);
    return gpupool_alloc_many(lease, &size, 1, options, out);
}

static gpupool_error *decrement(gpupool_client *client, const void *pointer, bool must_be_first)
{
    if (!pointer)
        return NULL;
    client_lock(client);
    struct block *block = NULL;
    gpupool_error *error = pointers_require_inside(&client->pointers, pointer, &block);
    if (!error && must_be_first && pointer != block_pointer(block))
        error = error_new(STATUS_INVALID_POINTER, "%p is inside the allocation at %p; free that",
                          pointer, block_pointer(block));
    if (error || --block->count) {
        client_unlock(client);
        return error;
    }

    uint64_t id = block->allocation_id;
    struct server *server = block->lease->loss ? NULL : block->lease->server;
    PbFreeRequest request = pb_free_request();
    request.lease_id = block->lease->id;
    request.allocation_ids = &id;
    request.n_allocation_ids = 1;
    /* A repeat of a waiting free could undo a later hold, and an owner wants its memory back. */
    bool may_wait = !block->may_be_shared && !block->is_mappable && !block->is_wrapped;
    struct unanswered_free pending = {.request = &request};
    if (server && !may_wait)
        free_begin(server, &pending);
    struct mapping *mapping = block_drop(block);
    client_unlock(client);
    mapping_close(mapping);
    if (!server)
        return NULL;
    return may_wait ? frees_add(server, request.lease_id, id) : free_send(server, &pending);
}

gpupool_error *gpupool_free(gpupool_client *client, void *pointer)
{
    ENTER(client, true);
    return decrement(client, pointer, true);
}

gpupool_error *gpupool_decrement(gpupool_client *client, const void *pointer)
{
    ENTER(client, true);
    return decrement(client, pointer, false);
}
