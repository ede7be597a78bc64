/* Giving a lease's allocations their pointers, and taking them back. */
#include <stdlib.h>

#include "client/src/mapping.h"

struct arrival {
    const PbAllocation *allocation;
    struct mapping *mapping;
    struct block *block; /* Once it has one. */
    bool is_known;
};

struct mapping *block_drop(struct block *block)
{
    struct mapping *mapping = block->mapping;
    LIST_REMOVE(block, in_lease);
    pointers_remove(&block->lease->server->client->pointers, block);
    return mapping;
}

static int compare_ids(const void *a, const void *b)
{
    return compare_u64((*(struct arrival *const *)a)->allocation->id,
                       (*(struct arrival *const *)b)->allocation->id);
}

/* The server has one hold for each lease and allocation, so there must be one block. */
static void find_known(gpupool_lease *lease, struct arrival *arrivals, size_t count)
{
    struct arrival **sorted = (void *)&arrivals[count];
    for (size_t i = 0; i < count; i++)
        sorted[i] = &arrivals[i];
    qsort(sorted, count, sizeof(void *), compare_ids);

    PbAllocation wanted;
    const struct arrival *key = &(struct arrival){.allocation = &wanted};
    struct block *block;
    LIST_FOREACH (block, &lease->blocks, in_lease) {
        wanted.id = block->allocation_id;
        struct arrival **found = bsearch(&key, sorted, count, sizeof(void *), compare_ids);
        if (found) {
            (*found)->block = block;
            (*found)->is_known = true;
        }
    }
}

static gpupool_error *add_block(gpupool_lease *lease, struct arrival *arrival)
{
    struct mapping *mapping = arrival->mapping;
    if (arrival->is_known)
        return !mapping || arrival->block->mapping
                   ? NULL
                   : error_new(STATUS_INVALID_ARGUMENT,
                               "this lease has allocation %" PRIu64
                               " unmapped already; free that pointer, or use another lease",
                               arrival->allocation->id);
    TRY(pointers_add(&lease->server->client->pointers, arrival->allocation,
                     mapping ? mapping->pointer : NULL, &arrival->block));
    arrival->block->lease = lease;
    arrival->block->mapping = mapping;
    arrival->mapping = NULL;
    LIST_INSERT_HEAD(&lease->blocks, arrival->block, in_lease);
    return NULL;
}

/* With the lock held. */
static gpupool_error *add_blocks(gpupool_lease *lease, struct arrival *arrivals, size_t count,
                                 bool are_shared, void **out)
{
    gpupool_error *error = NULL;
    for (size_t i = 0; i < count && !error; i++)
        error = add_block(lease, &arrivals[i]);
    for (struct arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
        if (error && arrival->block && !arrival->is_known) {
            arrival->mapping = block_drop(arrival->block);
        } else if (!error) {
            arrival->block->count += arrival->is_known;
            arrival->block->is_sealed |= arrival->allocation->sealed != 0;
            arrival->block->may_be_shared = are_shared;
            *out++ = block_pointer(arrival->block);
        }
    }
    return error;
}

/* With the lock held, which it drops. It frees those of them that have no block. */
static void let_go(gpupool_lease *lease, PbAllocation *const *allocations,
                   const struct arrival *arrivals, size_t count)
{
    uint64_t ids[MAX_BATCH_ITEMS];
    PbFreeRequest request = pb_free_request();
    request.lease_id = lease->id;
    request.allocation_ids = ids;
    for (size_t i = 0; i < min_u64(count, MAX_BATCH_ITEMS); i++)
        if (!arrivals || !arrivals[i].is_known)
            ids[request.n_allocation_ids++] = allocations[i]->id;

    struct unanswered_free pending = {.request = &request};
    free_begin(lease->server, &pending);
    client_unlock(lease->server->client);
    for (size_t i = 0; arrivals && i < count; i++)
        mapping_close(arrivals[i].mapping);
    error_free(free_send(lease->server, &pending));
}

gpupool_error *blocks_adopt(gpupool_lease *lease, PbAllocation *const *allocations, size_t count,
                            bool is_mapped, struct attempt *attempt, void **out)
{
    gpupool_client *client = lease->server->client;
    struct arrival *arrivals = calloc(count + 1, sizeof *arrivals + sizeof(void *));
    if (!arrivals) {
        if (!attempt) {
            client_lock(client);
            let_go(lease, allocations, NULL, count);
        }
        return error_no_memory();
    }
    gpupool_error *error = NULL;
    for (size_t i = 0; i < count; i++) {
        arrivals[i].allocation = allocations[i];
        if (is_mapped && !error)
            error = mapping_open(lease, allocations[i], &arrivals[i].mapping);
    }

    client_lock(client);
    if (attempt) {
        error = error_first(attempt_check(attempt, allocations, count), error);
        find_known(lease, arrivals, count);
    }
    if (!error)
        error = add_blocks(lease, arrivals, count, attempt != NULL, out);
    if (error && !(attempt && attempt->is_overtaken)) {
        let_go(lease, allocations, arrivals, count);
    } else {
        client_unlock(client);
        for (size_t i = 0; i < count; i++)
            mapping_close(arrivals[i].mapping);
    }
    free(arrivals);
    return error;
}
