#include "client/src/calls/call.h"

#include <stdlib.h>

#include "client/src/base/background.h"
#include "client/src/calls/cleanup.h"
#include "client/src/calls/frees.h"
#include "client/src/calls/undo.h"

/* If the thread cannot start, later calls still do its work. */
static void start_cleanup_if_needed(struct server *server)
{
    if (!background_is_alive(&server->cleanup_thread) && changes_first_to_clean_up(server))
        error_free(cleanup_start(server));
}

/* Whatever may have left a change on the list ends with this. */
static void finish_and_unlock(struct server *server)
{
    start_cleanup_if_needed(server);
    client_unlock(server->client);
}

static gpupool_error *call_after_frees(struct server *server, const struct rpc_unary *call,
                                       const struct sequel *sequel, void *out)
{
    client_lock(server->client);
    gpupool_error *error = frees_send(server);
    if (!error)
        error = ordering_call(server, call, sequel, out);
    finish_and_unlock(server);
    return error;
}

gpupool_error *server_call(struct server *server, const struct rpc_unary *call, void *out)
{
    return call_after_frees(server, call, NULL, out);
}

gpupool_error *server_call_then(struct server *server, const struct rpc_unary *call,
                                const struct sequel *sequel)
{
    return call_after_frees(server, call, sequel, NULL);
}

gpupool_error *server_allocate(struct server *server, const PbAllocateRequest *request,
                               PbAllocateResponse **out)
{
    client_lock(server->client);
    if (!server->frees.count || server->frees.lease_id != request->lease_id) {
        client_unlock(server->client);
        return CALL(server, allocate, request, out);
    }
    gpupool_error *error = frees_send_with(server, *request, out);
    finish_and_unlock(server);
    return error;
}

gpupool_error *server_flush_frees(struct server *server)
{
    if (!server->has_frees)
        return NULL;
    client_lock(server->client);
    gpupool_error *error = frees_send(server);
    finish_and_unlock(server);
    return error;
}

gpupool_error *server_copy(struct server *server, const struct bulk_copy *copy)
{
    uint64_t *storage = reallocarray(NULL, copy->count, 2 * sizeof *storage);
    if (!storage)
        return error_no_memory();
    struct targets targets = {.effect = copy->direction == TO_DEVICE ? EFFECT_BYTES : EFFECT_NONE,
                              .leases = {storage, 0},
                              .allocations = {storage + copy->count, 0}};
    for (size_t i = 0; i < copy->count; i++) {
        INVARIANT(copy->ranges[i].server == server && copy->ranges[i].host);
        ids_append(&targets.leases, copy->ranges[i].lease_id);
        ids_append(&targets.allocations, copy->ranges[i].allocation_id);
    }
    client_lock(server->client);
    gpupool_error *error = ordering_copy(server, &targets, copy);
    finish_and_unlock(server);
    free(storage);
    return error;
}

gpupool_error *server_give_up(struct server *server, struct change *change)
{
    client_lock(server->client);
    gpupool_error *error = frees_send(server);
    if (error)
        change_leave(server, change);
    else
        error = ordering_give_up(server, change);
    finish_and_unlock(server);
    return error;
}

void server_undo(struct server *server, const void *request, const void *reply)
{
    struct targets_storage storage;
    struct targets targets = targets_of(request, &storage);
    client_lock(server->client);
    error_free(undo_reply(server, &targets, reply));
    finish_and_unlock(server);
}

void server_free_unused(gpupool_lease *lease, struct ids ids, const gpupool_error *cause)
{
    struct server *server = lease->server;
    struct change *change = NULL;
    client_lock(server->client);
    error_free(undo_begin_free(lease, ids, &change));
    /* If the server is what failed, the caller is spared a second wait for it. */
    if (change && error_is_transport(cause))
        change_leave(server, change);
    else if (change)
        error_free(ordering_give_up(server, change));
    finish_and_unlock(server);
}

bool server_free_later(struct server *server, uint64_t lease_id, uint64_t allocation_id)
{
    if (!frees_can_add(server, lease_id))
        return false;
    gpupool_error *error = cleanup_start(server);
    if (error) {
        error_free(error);
        return false;
    }
    frees_add(server, lease_id, allocation_id);
    return true;
}

void server_give_up_later(struct server *server, struct change *change)
{
    INVARIANT(change->is_running && change->is_owed);
    change_leave(server, change);
    start_cleanup_if_needed(server);
}
