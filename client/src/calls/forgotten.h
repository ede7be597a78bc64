/* For a change that is still being made, when the server has forgotten its unanswered attempt, as
 * it does in a restart. What that attempt made is not given back first, since someone else could
 * take the room or the name, or the hold could be the memory's last. All of this needs the lock. */
#pragma once

#include "client/src/calls/changes.h"
#include "client/src/calls/sessions.h"

/* If the attempt took effect, *out gets the brief reply that was lost, for wire_free. It asks the
 * server, and drops the lock meanwhile. */
gpupool_error *forgotten_find_allocated(const struct call_context *context, struct session session,
                                        const PbAllocateRequest *request, PbAllocateResponse **out,
                                        bool *out_is_found);

/* For a Hold or an OpenName, which takes over what an earlier attempt made. The doubt of that
 * attempt becomes a change of its own, which is left alone until forgotten_leave. */
gpupool_error *forgotten_set_aside(struct server *server, struct change *change);
/* Once the change has been made or has failed. What it did not take over is then given back. */
void forgotten_leave(struct server *server, struct change *change, bool has_succeeded);
