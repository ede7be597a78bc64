/* Frees that wait a moment, so that the next allocation can carry them. All of this needs the lock.
 *
 * They stay in the list until a call that carried them has ended. So every call that starts
 * meanwhile, on any thread, sends them too, and none can overtake a free. */
#pragma once

#include "client/src/base/state.h"

/* False if the list is full, or has another lease's frees. */
bool frees_can_add(const struct server *server, uint64_t lease_id);
void frees_add(struct server *server, uint64_t lease_id, uint64_t allocation_id);
/* Drops those of a lease that is ending. */
void frees_forget(struct server *server, uint64_t lease_id);

/* These two drop the lock during their call. The first sends any that wait, in a Free. The second
 * sends them in an Allocate of the same lease. */
gpupool_error *frees_send(struct server *server);
gpupool_error *frees_send_with(struct server *server, PbAllocateRequest request,
                               PbAllocateResponse **out);

/* When the cleanup thread should look at the list next. */
uint64_t frees_next_check(const struct server *server, uint64_t now);
