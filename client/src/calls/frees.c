#include "client/src/calls/frees.h"

#include <string.h>

#include "client/src/base/background.h"
#include "client/src/calls/ordering.h"

#define FREE_DELAY (2 * MILLISECOND)
/* For this long after a free, the cleanup thread wakes by itself once in each FREE_DELAY. That is
 * on purpose: it spares the next free the system call that would wake it. */
#define BUSY_TIME (50 * MILLISECOND)

/* Marks the end of the list as it is now, however the list changes afterwards. */
static uint64_t end_mark(const struct server *server)
{
    return server->frees.done_count + server->frees.count;
}

/* Another thread may have removed some of them already. */
static void remove_up_to(struct server *server, uint64_t mark)
{
    struct waiting_frees *waiting = &server->frees;
    size_t count = subtract_floor(mark, waiting->done_count);
    waiting->done_count += count;
    SUBTRACT(waiting->count, count);
    memmove(waiting->ids, waiting->ids + count, waiting->count * sizeof *waiting->ids);
    server->has_frees = waiting->count > 0;
}

bool frees_can_add(const struct server *server, uint64_t lease_id)
{
    INVARIANT(client_is_locked(server->client));
    const struct waiting_frees *waiting = &server->frees;
    return waiting->count == 0 ||
           (waiting->count < MAX_WAITING_FREES && waiting->lease_id == lease_id);
}

void frees_add(struct server *server, uint64_t lease_id, uint64_t allocation_id)
{
    INVARIANT(frees_can_add(server, lease_id));
    struct waiting_frees *waiting = &server->frees;
    waiting->last_added_at = monotonic_ns();
    if (waiting->count == 0)
        waiting->due_at = waiting->last_added_at + FREE_DELAY;
    waiting->lease_id = lease_id;
    waiting->ids[waiting->count++] = allocation_id;
    server->has_frees = true;
    background_wake_by(&server->cleanup_thread, waiting->due_at);
}

void frees_forget(struct server *server, uint64_t lease_id)
{
    INVARIANT(client_is_locked(server->client));
    if (server->frees.lease_id == lease_id)
        remove_up_to(server, end_mark(server));
}

static gpupool_error *begin_carrying(struct server *server, enum effect effect, struct change **out)
{
    struct waiting_frees *waiting = &server->frees;
    struct targets targets = {
        effect, {&waiting->lease_id, 1}, {waiting->ids, waiting->count}, NULL};
    return change_begin(server, &targets, out);
}

gpupool_error *frees_send(struct server *server)
{
    INVARIANT(client_is_locked(server->client));
    if (!server->frees.count)
        return NULL;
    struct change *change = NULL;
    uint64_t mark = end_mark(server);
    server->frees.due_at = monotonic_ns() + FREE_DELAY;
    TRY(begin_carrying(server, EFFECT_FREE, &change));
    /* If the call fails they are owed, so they leave the list in any case. */
    gpupool_error *error = ordering_give_up(server, change);
    remove_up_to(server, mark);
    return error;
}

gpupool_error *frees_send_with(struct server *server, PbAllocateRequest request,
                               PbAllocateResponse **out)
{
    INVARIANT(server->frees.lease_id == request.lease_id);
    struct change *change = NULL;
    uint64_t mark = end_mark(server);
    TRY(begin_carrying(server, EFFECT_ALLOCATE, &change));
    request.free_allocation_ids = change->targets.allocations.items;
    request.n_free_allocation_ids = change->targets.allocations.count;
    TRY(ordering_make(server, change, &UNARY(allocate, &request, server->client->timeout), out));
    remove_up_to(server, mark);
    return NULL;
}

uint64_t frees_next_check(const struct server *server, uint64_t now)
{
    INVARIANT(client_is_locked(server->client));
    if (server->frees.count)
        return server->frees.due_at;
    if (now < server->frees.last_added_at + BUSY_TIME)
        return now + FREE_DELAY;
    return UINT64_MAX;
}
