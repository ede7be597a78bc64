/* How the higher layers call a server. Each call comes after the frees that are waiting, and in the
 * order that ordering.h describes. Whatever it leaves unfinished goes to the cleanup thread. */
#pragma once

#include "client/src/calls/ordering.h"

/* ---- Without the lock ---- */

/* Any unary call. The reply goes to *out, which may be NULL, and is freed with wire_free. */
gpupool_error *server_call(struct server *server, const struct rpc_unary *call, void *out);
#define CALL(server, rpc, request, out) \
    server_call(server, &UNARY(rpc, request, (server)->client->timeout), out)

/* The same for a call whose reply only leads to a second step. */
gpupool_error *server_call_then(struct server *server, const struct rpc_unary *call,
                                const struct sequel *sequel);

/* The lease's waiting frees go in the same request. */
gpupool_error *server_allocate(struct server *server, const PbAllocateRequest *request,
                               PbAllocateResponse **out);

gpupool_error *server_flush_frees(struct server *server);

/* One Write or Read stream. The caller flushes the frees, once for all of its streams. */
gpupool_error *server_copy(struct server *server, const struct bulk_copy *copy);

/* Makes a change that the caller has begun, and that gives something up. */
gpupool_error *server_give_up(struct server *server, struct change *change);

/* Gives back what a call created, when its reply came but the library could not use it. */
void server_undo(struct server *server, const void *request, const void *reply);

/* Frees those of the allocations that have no pointer, after `cause` kept them from getting one. It
 * reorders and overwrites the ids. */
void server_free_unused(gpupool_lease *lease, struct ids ids, const gpupool_error *cause);

/* ---- With the lock held ---- */

/* Adds to the waiting frees. False if this one cannot wait with them. */
bool server_free_later(struct server *server, uint64_t lease_id, uint64_t allocation_id);

/* Like server_give_up, but the cleanup thread or a later call makes the change. */
void server_give_up_later(struct server *server, struct change *change);
