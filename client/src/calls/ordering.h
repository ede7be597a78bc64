/* Keeps a client's calls on one server in their order, whatever becomes of their answers.
 *
 * Each change runs in a session. If it is left in doubt, a fence of that session settles it, and
 * what it turns out to have created is undone. If it is left owed, it is made again until it
 * succeeds.
 *
 * A later call whose targets overlap such a change first settles it, or makes it. The cleanup
 * thread does the same for the rest, and so does a call that is refused room which they may keep. A
 * server without sessions leaves a doubt for good, and a later call that it could undo is refused.
 *
 * Each function needs the lock, and drops it while it waits or calls. Higher layers use call.h. */
#pragma once

#include "client/src/calls/changes.h"
#include "client/src/calls/transport/bulk.h"

/* What a caller does with a reply, as a part of the same attempt and without the lock. If it fails,
 * it corrects the attempt, so that both steps are settled or repeated together. */
struct sequel {
    gpupool_error *(*run)(const void *reply, void *state, struct rpc_attempt *attempt);
    void *state;
};

/* Any unary call. Its reply goes to the sequel if there is one, and otherwise to *out. */
gpupool_error *ordering_call(struct server *server, const struct rpc_unary *call,
                             const struct sequel *sequel, void *out);
/* A write or a read, which may be sent again from its start. */
gpupool_error *ordering_copy(struct server *server, const struct targets *targets,
                             const struct bulk_copy *copy);

/* These two make a change that the caller has begun, and then leave it. One that gives something up
 * needs no request, since its targets say it all. */
gpupool_error *ordering_make(struct server *server, struct change *change,
                             const struct rpc_unary *call, void *out);
gpupool_error *ordering_give_up(struct server *server, struct change *change);

/* For the cleanup thread: one step on a change that is left over. It waits for no other call. */
gpupool_error *ordering_clean_up(struct server *server, struct change *change);
