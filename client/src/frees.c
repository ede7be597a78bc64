/* Frees that wait a moment, so that they can ride on the next allocation.
 *
 * They stay in the list until the server has confirmed them. So every call that starts meanwhile,
 * on any thread, sends them too, and none can overtake a free. */
#include "client/src/client.h"

#define FREE_DELAY (2 * MILLISECOND)
/* For this long after a free the janitor keeps looking, and the next one need not wake it. */
#define BUSY_TIME (50 * MILLISECOND)

void frees_peek(struct server *server, struct frees *out)
{
    client_lock(server->client);
    const struct frees *waiting = &server->frees;
    out->lease_id = waiting->lease_id;
    out->done_count = waiting->done_count;
    out->count = waiting->count;
    memcpy(out->ids, waiting->ids, waiting->count * sizeof *out->ids);
    client_unlock(server->client);
}

void frees_confirm(struct server *server, const struct frees *sent)
{
    struct frees *waiting = &server->frees;
    client_lock(server->client);
    size_t count = subtract_floor(sent->done_count + sent->count, waiting->done_count);
    waiting->done_count += count;
    waiting->count -= count;
    memmove(waiting->ids, waiting->ids + count, waiting->count * sizeof *waiting->ids);
    server->has_frees = waiting->count > 0;
    client_unlock(server->client);
}

gpupool_error *frees_flush(struct server *server)
{
    struct frees sent;
    if (!server->has_frees)
        return NULL;
    frees_peek(server, &sent);
    PbFreeRequest request = pb_free_request();
    request.lease_id = sent.lease_id;
    request.allocation_ids = sent.ids;
    request.n_allocation_ids = sent.count;
    /* Without an answer they become a chore. */
    gpupool_error *error =
        sent.count ? janitor_call(server, &UNARY(free, &request, server->client->timeout), NULL)
                   : NULL;
    frees_confirm(server, &sent);
    return error;
}

gpupool_error *frees_add(struct server *server, uint64_t lease_id, uint64_t allocation_id)
{
    struct frees *waiting = &server->frees;
    gpupool_error *error = NULL;
    client_lock(server->client);
    while (waiting->count == MAX_WAITING_FREES ||
           (waiting->count && waiting->lease_id != lease_id)) {
        client_unlock(server->client);
        error = error_first(error, frees_flush(server));
        client_lock(server->client);
    }
    server->freed_at = monotonic_ns();
    if (waiting->count == 0)
        server->frees_due_at = server->freed_at + FREE_DELAY;
    waiting->lease_id = lease_id;
    waiting->ids[waiting->count++] = allocation_id;
    server->has_frees = true;
    gpupool_error *no_janitor = janitor_wake_by(server, server->frees_due_at);
    client_unlock(server->client);

    if (no_janitor)
        error = error_first(error, frees_flush(server));
    error_free(no_janitor);
    return error;
}

void frees_forget(struct server *server, uint64_t lease_id)
{
    if (server->frees.lease_id != lease_id)
        return;
    server->frees.done_count += server->frees.count;
    server->frees.count = 0;
    server->has_frees = false;
}

uint64_t frees_next_look(const struct server *server, uint64_t now)
{
    return server->frees.count                  ? server->frees_due_at
           : now < server->freed_at + BUSY_TIME ? now + FREE_DELAY
                                                : UINT64_MAX;
}
