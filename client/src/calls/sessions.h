/* A client's sessions on one server, as session.proto describes them. Each change borrows one. */
#pragma once

#include "client/src/calls/transport/retry.h"

/* ---- With the lock held. Those that take a context drop it during their call. ---- */

/* A session at its next epoch, or none from a server that has no sessions. */
gpupool_error *session_take(const struct call_context *context, struct session *out);
/* Once no call of its epoch can run any more. */
void session_give(struct server *server, struct session session);

/* Fails with UNSUPPORTED if the server has no sessions any more. The reply is for wire_free. */
gpupool_error *session_fence(const struct call_context *context, struct session session,
                             PbFenceResponse **out);
/* Visits what the call of that epoch allocated or held for the lease, with the lock held. A lease
 * that has ended has nothing. */
typedef gpupool_error *page_visitor(const PbListAllocationsResponse *page, void *state);
gpupool_error *session_list_made(const struct call_context *context, struct session session,
                                 uint64_t lease_id, page_visitor *visit, void *state);

/* ---- With or without it ---- */

PbFenceRequest session_fence_request(struct session session);
struct rpc_attempt session_attempt(struct session session);
