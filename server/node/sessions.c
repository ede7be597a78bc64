#include "server/node/sessions.h"

#include <stdlib.h>

#include "server/node/dedup.h"
#include "server/node/node.h"

/* A fence that waits for its session's call to end. */
struct waiting_fence {
    struct caller caller;
    struct fence_request request;
    SLIST_ENTRY(waiting_fence) in_session;
};

gpupool_error *node_open_session(const struct caller *caller, uint64_t *out_id)
{
    return session_table_add(&caller->node->sessions, caller, out_id);
}

/* ---- Fences ---- */

static void answer_fence(const struct caller *caller, const struct fence_request *request,
                         enum call_outcome outcome, struct iovec bytes)
{
    struct reply reply = {0};
    request->add_outcome(&reply, outcome, bytes);
    caller_finish(caller, NULL, &reply);
}

/* Tells of a call that has ended. It has a reply only if it succeeded. */
static void answer_ended(const struct caller *caller, const struct fence_request *request,
                         struct kept_reply kept)
{
    if (!kept.ops) {
        answer_fence(caller, request, OUTCOME_FAILED, (struct iovec){0});
        return;
    }
    struct iovec bytes = {.iov_len = kept.size};
    gpupool_error *error = NULL;
    if (kept.size) {
        bytes.iov_base = malloc(kept.size);
        if (bytes.iov_base)
            error = kept.ops->read(kept.handle, bytes.iov_base);
        else
            error = error_no_memory();
    }
    if (error)
        caller_finish(caller, error, NULL);
    else
        answer_fence(caller, request, OUTCOME_SUCCEEDED, bytes);
    free(bytes.iov_base);
}

/* A restart forgets every session, but a receipt may still tell of the call. */
static void answer_unknown(const struct caller *caller, const struct fence_request *request)
{
    struct reply recalled = {0};
    if (!dedup_recall(caller->node, caller->tenant, request->target, &recalled))
        answer_fence(caller, request, OUTCOME_FORGOTTEN, (struct iovec){0});
    else if (recalled.lacks_memory)
        caller_finish(caller, error_no_memory(), NULL);
    else
        answer_fence(caller, request, OUTCOME_SUCCEEDED,
                     (struct iovec){recalled.bytes, recalled.size});
    free(recalled.bytes);
}

/* The session keeps it. */
static struct kept_reply reply_at(const struct session *session, uint64_t epoch)
{
    INVARIANT(holds_mutex(&session->owner->table->lock));
    if (epoch != session->caller.origin.epoch)
        return (struct kept_reply){0};
    return session->reply;
}

/* A client that keeps giving up on a call in a hung driver must not pile up fences. */
static void dismiss_cancelled_fences(struct session *session)
{
    INVARIANT(holds_mutex(&session->owner->table->lock));
    for (struct waiting_fence **link = &SLIST_FIRST(&session->fences); *link;) {
        struct waiting_fence *fence = *link;
        if (!caller_is_cancelled(&fence->caller)) {
            link = &SLIST_NEXT(fence, in_session);
            continue;
        }
        *link = SLIST_NEXT(fence, in_session);
        answer_fence(&fence->caller, &fence->request, OUTCOME_RUNNING, (struct iovec){0});
        free(fence);
    }
}

/* Cancels the session's call, and answers the fence now or when that call ends. */
static void fence_running(struct session *session, const struct caller *caller,
                          const struct fence_request *request)
{
    struct session_table *table = session->owner->table;
    INVARIANT(holds_mutex(&table->lock) && session->is_running);
    if (!caller_is_cancelled(&session->caller)) {
        table->counters.fenced_calls++;
        session->caller.transport->cancel(session->caller.call);
    }
    session->epoch = max_u64(session->epoch, request->target.epoch);
    dismiss_cancelled_fences(session);
    if (!request->waits) {
        answer_fence(caller, request, OUTCOME_RUNNING, (struct iovec){0});
        return;
    }
    struct waiting_fence *fence = malloc(sizeof *fence);
    if (!fence) {
        caller_finish(caller, error_no_memory(), NULL);
        return;
    }
    *fence = (struct waiting_fence){.caller = *caller, .request = *request};
    SLIST_INSERT_HEAD(&session->fences, fence, in_session);
}

/* Closes the epochs up to this one, in none of which a call is running. */
static void close_epochs(struct session *session, uint64_t epoch)
{
    if (epoch <= session->epoch)
        return;
    INVARIANT(!session->is_running);
    session->epoch = epoch;
    session_leave_idle(session);
    session_become_idle(session);
}

void node_fence(const struct caller *caller, const struct fence_request *request)
{
    struct node *node = caller->node;
    uint64_t epoch = request->target.epoch;
    INVARIANT(!caller->origin.session_id);
    uv_mutex_lock(&node->sessions.lock);
    struct session *session =
        session_find(&node->sessions, caller_scope(caller), request->target.session_id);
    if (!session) {
        uv_mutex_unlock(&node->sessions.lock);
        answer_unknown(caller, request);
    } else if (session->is_running && session->caller.origin.epoch <= epoch) {
        bool may_wait_for_name = session->caller.operation == OPERATION_open_name;
        fence_running(session, caller, request);
        uv_mutex_unlock(&node->sessions.lock);
        if (may_wait_for_name)
            name_waiters_retry(&node->name_waiters);
    } else {
        close_epochs(session, epoch);
        struct kept_reply kept = kept_reply_share(reply_at(session, epoch));
        uv_mutex_unlock(&node->sessions.lock);
        answer_ended(caller, request, kept);
        kept_reply_clear(&kept);
    }
}

/* ---- Calls in a session ---- */

gpupool_error *session_check_caller(const struct caller *caller)
{
    /* A fence would wait for itself, and a caller without a tenant has no sessions. */
    if (caller->operation == OPERATION_fence || !caller->tenant)
        return error_new(STATUS_INVALID_ARGUMENT, "this call cannot be made in a session");
    return NULL;
}

static gpupool_error *enter(const struct caller *caller, struct session **out)
{
    uint64_t id = caller->origin.session_id, epoch = caller->origin.epoch;
    struct session *session = session_find(&caller->node->sessions, caller_scope(caller), id);
    if (!session)
        return error_new(STATUS_CANCELLED, "there is no session %" PRIu64 "; open a new one", id);
    if (epoch <= session->epoch)
        return error_new(STATUS_CANCELLED, "session %" PRIu64 " is past epoch %" PRIu64, id, epoch);
    if (session->is_running)
        return error_new(STATUS_CANCELLED,
                         "a call is still running in session %" PRIu64 "; fence it first", id);
    session_leave_idle(session);
    session->epoch = epoch;
    session->caller = *caller;
    session->is_running = true;
    *out = session;
    return NULL;
}

gpupool_error *session_begin_call(const struct caller *caller, struct session **out)
{
    struct session_table *table = &caller->node->sessions;
    INVARIANT(caller->operation != OPERATION_fence && caller->tenant);
    uv_mutex_lock(&table->lock);
    gpupool_error *error = enter(caller, out);
    if (error)
        table->counters.fenced_calls++;
    uv_mutex_unlock(&table->lock);
    return error;
}

void session_end_call(struct session *session, struct kept_reply reply)
{
    struct session_table *table = session->owner->table;
    uv_mutex_lock(&table->lock);
    INVARIANT(session->is_running && !session->reply.ops);
    session->is_running = false;
    if (session->caller.origin.epoch == session->epoch)
        session->reply = reply;
    else
        kept_reply_clear(&reply);
    while (!SLIST_EMPTY(&session->fences)) {
        struct waiting_fence *fence = SLIST_FIRST(&session->fences);
        SLIST_REMOVE_HEAD(&session->fences, in_session);
        answer_ended(&fence->caller, &fence->request,
                     reply_at(session, fence->request.target.epoch));
        free(fence);
    }
    session_become_idle(session);
    uv_mutex_unlock(&table->lock);
}
