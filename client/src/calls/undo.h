/* Gives back what a call created for a caller who will never know of it. All of this needs the
 * lock. It only puts owed changes on the list, for the cleanup thread or a later call to make. */
#pragma once

#include "client/src/calls/changes.h"
#include "client/src/calls/sessions.h"

/* They fail only for lack of host memory, and can then be repeated. */
gpupool_error *undo_reply(struct server *server, const struct targets *targets, const void *reply);
gpupool_error *undo_packed_reply(struct server *server, const struct targets *targets,
                                 ProtobufCBinaryData packed);

/* For a call whose session the server has forgotten, and so its reply too. It asks the server, and
 * drops the lock meanwhile, but has done with the targets by then. It can be repeated. */
gpupool_error *undo_forgotten(const struct call_context *context, const struct targets *targets,
                              struct session session);

/* Begins a free of those allocations that have neither a pointer nor a claim. Without any such,
 * *out is NULL. It reorders and overwrites the ids. */
gpupool_error *undo_begin_free(gpupool_lease *lease, struct ids ids, struct change **out);
