#include "client/src/calls/sessions.h"

/* A daemon may be replaced by a newer one at any time. */
#define UNSUPPORTED_TIME SECOND

static gpupool_error *call_unlocked(const struct call_context *context,
                                    const struct rpc_unary *call, void *out)
{
    struct server *server = context->server;
    client_unlock(server->client);
    gpupool_error *error = retry_call(context, call, out);
    client_lock(server->client);
    if (error_is(error, STATUS_UNSUPPORTED)) {
        server->sessions.count = 0;
        server->sessions.unsupported_until = monotonic_ns() + UNSUPPORTED_TIME;
    }
    return error;
}

static gpupool_error *open_session(const struct call_context *context, struct session *out)
{
    PbOpenSessionRequest request = pb_open_session_request();
    PbOpenSessionResponse *reply = NULL;
    TRY(call_unlocked(context, &UNARY(open_session, &request, context->server->client->timeout),
                      &reply));
    *out = (struct session){.id = reply->session_id};
    wire_free(reply);
    if (!out->id)
        return bad_reply(context->server, "has no session");
    return NULL;
}

gpupool_error *session_take(const struct call_context *context, struct session *out)
{
    INVARIANT(client_is_locked(context->server->client));
    struct idle_sessions *idle = &context->server->sessions;
    *out = (struct session){0};
    if (idle->count) {
        *out = idle->items[--idle->count];
    } else if (monotonic_ns() >= idle->unsupported_until) {
        gpupool_error *error = open_session(context, out);
        if (error && !error_is(error, STATUS_UNSUPPORTED))
            return error;
        error_free(error);
    }
    out->epoch++;
    return NULL;
}

void session_give(struct server *server, struct session session)
{
    INVARIANT(client_is_locked(server->client));
    struct idle_sessions *idle = &server->sessions;
    if (session.id && idle->count < MAX_IDLE_SESSIONS)
        idle->items[idle->count++] = session;
}

PbFenceRequest session_fence_request(struct session session)
{
    PbFenceRequest request = pb_fence_request();
    request.session_id = session.id;
    request.epoch = session.epoch;
    return request;
}

gpupool_error *session_fence(const struct call_context *context, struct session session,
                             PbFenceResponse **out)
{
    INVARIANT(session.id != 0);
    struct server *server = context->server;
    PbFenceRequest request = session_fence_request(session);
    request.wait = context->may_wait;
    TRY(call_unlocked(context, &UNARY(fence, &request, server->client->timeout), out));
    switch ((*out)->outcome) {
    case CALL_OUTCOME(FORGOTTEN):
        /* Most likely it has restarted. The others would cost a refusal and a fence each. */
        server->sessions.count = 0;
        return NULL;
    case CALL_OUTCOME(SUCCEEDED):
    case CALL_OUTCOME(FAILED):
        return NULL;
    default:
        wire_free(*out);
        *out = NULL;
        return error_new(STATUS_DEADLINE_EXCEEDED, "%s: the server is still working on it",
                         server->address->text);
    }
}

gpupool_error *session_list_made(const struct call_context *context, struct session session,
                                 uint64_t lease_id, page_visitor *visit, void *state)
{
    PbListAllocationsRequest request = pb_list_allocations_request();
    request.lease_id = lease_id;
    request.session_id = session.id;
    request.epoch = session.epoch;
    request.page_size = MAX_BATCH_ITEMS;
    struct rpc_unary call = UNARY(list_allocations, &request, context->server->client->timeout);
    PbListAllocationsResponse *page = NULL;
    gpupool_error *error;
    do {
        PbListAllocationsResponse *previous = page;
        page = NULL;
        error = call_unlocked(context, &call, &page);
        wire_free(previous);
        if (!error) {
            request.page_token = page->next_page_token;
            error = visit(page, state);
        }
    } while (!error && *request.page_token);
    wire_free(page);
    if (!error_is(error, STATUS_LEASE_LOST))
        return error;
    error_free(error);
    return NULL;
}

struct rpc_attempt session_attempt(struct session session)
{
    if (!session.id)
        return (struct rpc_attempt){0};
    return (struct rpc_attempt){.session_id = session.id, .epoch = session.epoch};
}
