#include "client/src/memory/blocks.h"

#include <stdlib.h>

#include "client/src/base/claims.h"
#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"

/* An allocation on its way to a pointer. */
struct adoption {
    const PbAllocation *allocation;
    struct mapping *mapping; /* Until a block takes it over. */
    struct block *block;     /* Once it has one. */
    bool had_block;          /* The lease held it already. */
};

struct mapping *block_drop(struct block *block)
{
    INVARIANT(client_is_locked(block->lease->server->client));
    struct mapping *mapping = block->mapping;
    LIST_REMOVE(block, in_lease);
    pointers_remove(&block->lease->server->client->pointers, block);
    return mapping;
}

static int compare_ids(const void *a, const void *b)
{
    return compare_u64((*(struct adoption *const *)a)->allocation->id,
                       (*(struct adoption *const *)b)->allocation->id);
}

/* The server has one hold for each lease and allocation, so there must be one block. */
static void find_existing_blocks(gpupool_lease *lease, struct adoption *adoptions, size_t count)
{
    INVARIANT(client_is_locked(lease->server->client));
    /* The caller has left room for a list of pointers behind them. */
    struct adoption **sorted = (void *)&adoptions[count];
    for (size_t i = 0; i < count; i++)
        sorted[i] = &adoptions[i];
    qsort(sorted, count, sizeof(void *), compare_ids);

    PbAllocation wanted;
    const struct adoption *key = &(struct adoption){.allocation = &wanted};
    struct block *block;
    LIST_FOREACH (block, &lease->blocks, in_lease) {
        wanted.id = block->allocation_id;
        struct adoption **found = bsearch(&key, sorted, count, sizeof(void *), compare_ids);
        if (found) {
            (*found)->block = block;
            (*found)->had_block = true;
        }
    }
}

static gpupool_error *add_block(gpupool_lease *lease, struct adoption *adoption)
{
    struct mapping *mapping = adoption->mapping;
    if (adoption->had_block && mapping && !adoption->block->mapping)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "this lease has allocation %" PRIu64
                         " unmapped already; free that pointer, or use another lease",
                         adoption->allocation->id);
    if (adoption->had_block)
        return NULL;
    TRY(pointers_add(&lease->server->client->pointers, adoption->allocation,
                     mapping ? mapping->pointer : NULL, &adoption->block));
    adoption->block->lease = lease;
    adoption->block->mapping = mapping;
    adoption->mapping = NULL;
    LIST_INSERT_HEAD(&lease->blocks, adoption->block, in_lease);
    return NULL;
}

static void drop_new_blocks(struct adoption *adoptions, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (adoptions[i].block && !adoptions[i].had_block)
            adoptions[i].mapping = block_drop(adoptions[i].block);
}

/* All or none. */
static gpupool_error *add_blocks(gpupool_lease *lease, struct adoption *adoptions, size_t count,
                                 bool are_shared, void **out)
{
    INVARIANT(client_is_locked(lease->server->client));
    for (size_t i = 0; i < count; i++) {
        gpupool_error *error = add_block(lease, &adoptions[i]);
        if (error) {
            drop_new_blocks(adoptions, count);
            return error;
        }
    }
    for (size_t i = 0; i < count; i++) {
        struct block *block = adoptions[i].block;
        if (adoptions[i].had_block)
            block->count++;
        if (adoptions[i].allocation->sealed)
            block->is_sealed = true;
        block->may_be_shared = are_shared;
        out[i] = block_pointer(block);
    }
    return NULL;
}

static gpupool_error *make_blocks(gpupool_lease *lease, PbAllocation *const *allocations,
                                  size_t count, bool is_mapped, bool are_shared, void **out)
{
    gpupool_client *client = lease->server->client;
    struct adoption *adoptions = calloc(count + 1, sizeof *adoptions + sizeof(void *));
    if (!adoptions)
        return error_no_memory();
    gpupool_error *error = NULL;
    for (size_t i = 0; i < count; i++) {
        adoptions[i].allocation = allocations[i];
        if (is_mapped && !error)
            error = mapping_open(lease, allocations[i], &adoptions[i].mapping);
    }
    if (!error) {
        client_lock(client);
        if (are_shared)
            find_existing_blocks(lease, adoptions, count);
        error = add_blocks(lease, adoptions, count, are_shared, out);
        client_unlock(client);
    }
    for (size_t i = 0; i < count; i++)
        mapping_close(adoptions[i].mapping);
    free(adoptions);
    return error;
}

gpupool_error *blocks_adopt(gpupool_lease *lease, PbAllocation *const *allocations, size_t count,
                            bool is_mapped, void **out)
{
    gpupool_error *error = make_blocks(lease, allocations, count, is_mapped, false, out);
    if (error) {
        uint64_t storage[MAX_BATCH_ITEMS];
        server_free_unused(lease, ids_of_allocations(allocations, count, storage), error);
    }
    return error;
}

gpupool_error *blocks_adopt_held(gpupool_lease *lease, PbAllocation *const *allocations,
                                 size_t count, bool is_mapped, uint64_t ended_frees, void **out)
{
    struct server *server = lease->server;
    uint64_t storage[MAX_BATCH_ITEMS];
    struct claim claim = {.ids = ids_of_allocations(allocations, count, storage)};
    struct targets targets = {EFFECT_HOLD, {&lease->id, 1}, claim.ids, NULL};
    client_lock(server->client);
    claims_add(lease, &claim);
    bool has_met_a_free = server->ended_frees != ended_frees || server->has_frees ||
                          changes_first_in_the_way(server, &targets);
    client_unlock(server->client);

    /* A free that began before the claim may have reached the server after the call that made the
     * hold. So it is made again, and this call comes after all such frees. */
    gpupool_error *error = NULL;
    if (has_met_a_free) {
        PbHoldRequest request = pb_hold_request();
        request.lease_id = lease->id;
        request.allocation_ids = claim.ids.items;
        request.n_allocation_ids = claim.ids.count;
        error = explain_lost_lease(server, &lease->id, 1, CALL(server, hold, &request, NULL));
    }
    if (!error)
        error = make_blocks(lease, allocations, count, is_mapped, true, out);

    client_lock(server->client);
    claims_remove(lease, &claim);
    client_unlock(server->client);
    if (error)
        server_free_unused(lease, claim.ids, error);
    return error;
}

/* Whether touching the address would fault. */
static bool is_device_pointer(const gpupool_client *client, const void *address)
{
    const struct block *block = pointers_find(&client->pointers, address);
    if (block && block->mapping)
        return !block->mapping->host_addresses;
    return pointers_cover(&client->pointers, address);
}

static gpupool_error *find_range(gpupool_client *client, const void *pointer, size_t size,
                                 const void *host, struct remote_range *out)
{
    INVARIANT(client_is_locked(client));
    struct block *block = NULL;
    TRY(pointers_require(&client->pointers, pointer, &block));
    uint64_t offset = (uintptr_t)pointer - block->addresses->start;
    if (block->lease->loss)
        return error_copy(block->lease->loss);
    if (!range_fits(offset, size, block->size_bytes))
        return error_new(STATUS_OUT_OF_RANGE,
                         "%zu bytes at offset %" PRIu64
                         " do not fit in the allocation at %p, which has %" PRIu64 " bytes",
                         size, offset, block_pointer(block), block->size_bytes);
    if (host && is_device_pointer(client, host))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "%p is a device pointer, where host memory is needed", host);
    *out = (struct remote_range){
        block->lease->server, block->lease->id, block->allocation_id, offset, size, (char *)host};
    return NULL;
}

gpupool_error *blocks_find_range(gpupool_client *client, const void *pointer, size_t size,
                                 const void *host, struct remote_range *out)
{
    client_lock(client);
    gpupool_error *error = find_range(client, pointer, size, host, out);
    client_unlock(client);
    return error;
}
