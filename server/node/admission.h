/* The start and the end of every call: who the caller is, whether its role and its limits let it
 * in, and the counts and the log of how calls end. Any thread may call these, under any lock. */
#pragma once

#include "server/node/caller.h"

/* Before the request is read. It sets the caller's tenant and role, even if it refuses the call. */
gpupool_error *admission_begin(struct caller *caller);

/* Which tenant the caller is now, whatever its operation. NULL if it has no identity. */
struct tenant *admission_find_tenant(const struct caller *caller);

/* After a reload: whether a call that was let in may go on. */
gpupool_error *admission_review(const struct caller *caller);

/* For each call that was let in, once it takes no more memory. */
void admission_end(const struct caller *caller);

/* For each error that a call is answered with. It logs those that are refusals. */
void admission_note_error(const struct caller *caller, const gpupool_error *error);
