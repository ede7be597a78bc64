#include "client/src/calls/ordering.h"

#include "client/src/calls/forgotten.h"
#include "client/src/calls/sessions.h"
#include "client/src/calls/undo.h"
#include "common/units.h"

/* The server keeps a session's last reply until it hears of a higher epoch. */
#define LARGE_REPLY_BYTES (16 * KIB)

/* What is sent: a unary call and where its reply goes, or else a copy. */
struct outgoing {
    const struct rpc_unary *call;
    void *out;
    const struct sequel *sequel; /* Or NULL. With one, the reply goes only there. */
    const struct bulk_copy *copy;
};

/* ---- Settling a doubt ---- */

static void end_doubt(struct server *server, struct change *change, const PbFenceResponse *fence)
{
    INVARIANT(change_can_be_fenced(change));
    if (fence->outcome == CALL_OUTCOME(SUCCEEDED))
        change_note_success(server, change);
    if (fence->outcome != CALL_OUTCOME(FORGOTTEN))
        session_give(server, change->session);
    change->session = (struct session){0};
    change->is_in_doubt = false;
}

/* Undoes what the fenced call created, and ends its doubt. */
static gpupool_error *apply_fence(const struct call_context *context, struct change *change,
                                  const PbFenceResponse *fence)
{
    struct server *server = context->server;
    struct session session = change->session;
    if (fence->outcome == CALL_OUTCOME(SUCCEEDED))
        TRY(undo_packed_reply(server, &change->targets, fence->reply));
    if (fence->outcome == CALL_OUTCOME(FORGOTTEN)) {
        TRY(undo_forgotten(context, &change->targets, session));
        /* That dropped the lock, so another thread may have settled it. */
        change = changes_find_doubt(server, session);
        if (!change)
            return NULL;
    }
    end_doubt(server, change, fence);
    change_leave(server, change);
    return NULL;
}

/* Several threads may fence one call, each on its own channel. The first to hear settles it. */
static gpupool_error *settle(const struct call_context *context, struct session session)
{
    PbFenceResponse *fence = NULL;
    gpupool_error *error = session_fence(context, session, &fence);
    struct change *change = changes_find_doubt(context->server, session);
    if (!change) {
        error_free(error);
        error = NULL;
    } else if (error_is(error, STATUS_UNSUPPORTED)) {
        /* The server has no sessions any more, so no fence can ever settle this doubt. */
        change->session = (struct session){0};
        change_leave(context->server, change);
        error_free(error);
        error = NULL;
    } else if (!error) {
        error = apply_fence(context, change, fence);
    }
    wire_free(fence);
    return error;
}

/* ---- Dealing with earlier changes ---- */

static gpupool_error *await_progress(const struct call_context *context)
{
    struct server *server = context->server;
    if (!context->may_wait || monotonic_ns() >= context->deadline)
        return error_new(STATUS_DEADLINE_EXCEEDED, "%s: the server did not answer within %s",
                         server->address->text, format_duration(server->client->timeout).text);
    client_wait(server->client, &server->changes_progressed, context->deadline);
    return NULL;
}

/* For a doubt that no fence can settle. If the daemon has sessions, it is not the one that left
 * that doubt. */
static gpupool_error *refuse_unless_replaced(const struct call_context *context)
{
    struct session session;
    TRY(session_take(context, &session));
    if (!session.id)
        return error_new(
            STATUS_UNSUPPORTED,
            "%s: it could still arrive and undo this one, and this gpupoold is too old "
            "to prevent that; upgrade it, or use other memory or another name",
            context->server->address->text);
    session_give(context->server, session);
    changes_drop_old_doubts(context->server);
    return NULL;
}

static gpupool_error *give_up(const struct call_context *context, struct change *change);

/* Takes one step towards the end of an earlier change, which may be gone afterwards. */
static gpupool_error *advance(const struct call_context *context, struct change *earlier)
{
    if (earlier->is_running)
        return await_progress(context);
    if (change_can_be_fenced(earlier))
        return settle(context, earlier->session);
    if (earlier->is_owed)
        return give_up(context, earlier);
    INVARIANT(earlier->is_in_doubt);
    return refuse_unless_replaced(context);
}

static gpupool_error *await_turn(const struct call_context *context, const struct targets *targets)
{
    for (;;) {
        struct change *earlier = changes_first_in_the_way(context->server, targets);
        if (!earlier)
            return NULL;
        TRY(error_wrap(advance(context, earlier),
                       "an earlier call on the same memory, name or lease has not ended"));
    }
}

/* Ends the changes that may keep room. False if some are left. */
static bool regain_room(const struct call_context *context)
{
    for (;;) {
        struct change *earlier = changes_first_keeping_room(context->server);
        if (!earlier)
            return true;
        gpupool_error *error = advance(context, earlier);
        if (error) {
            error_free(error);
            return false;
        }
    }
}

/* ---- Making a call ---- */

static gpupool_error *send_call(const struct call_context *context, const struct outgoing *outgoing,
                                struct rpc_attempt *attempt)
{
    const struct sequel *sequel = outgoing->sequel;
    void *reply = NULL;
    TRY(channel_call_once(context->server, context->channel, outgoing->call, context->deadline,
                          attempt, sequel ? &reply : outgoing->out));
    if (!sequel)
        return NULL;
    gpupool_error *error = sequel->run(reply, sequel->state, attempt);
    wire_free(reply);
    return error;
}

static gpupool_error *send_unlocked(struct call_context *context, const struct outgoing *outgoing,
                                    struct rpc_attempt *attempt)
{
    gpupool_error *error;
    client_unlock(context->server->client);
    if (outgoing->call) {
        error = send_call(context, outgoing, attempt);
    } else {
        /* A stream's timeout measures a lack of progress, so the time that it runs is not counted.
         */
        uint64_t began_at = monotonic_ns();
        error = bulk_run(outgoing->copy, attempt);
        context->deadline += monotonic_ns() - began_at;
    }
    client_lock(context->server->client);
    return error;
}

static bool retry_unlocked(struct retry *retry, const struct call_context *context,
                           const struct rpc_attempt *attempt, gpupool_error **error)
{
    /* A success makes it neither wait nor call. */
    if (!*error)
        return retry_again(retry, context, attempt, error);
    client_unlock(context->server->client);
    bool is_again = retry_again(retry, context, attempt, error);
    client_lock(context->server->client);
    return is_again;
}

/* The server gives these answers without waiting for what it cuts off. */
static bool may_be_cut_off(enum status answer)
{
    return answer == STATUS_CANCELLED || answer == STATUS_DEADLINE_EXCEEDED ||
           answer == STATUS_UNAUTHENTICATED || answer == STATUS_PERMISSION_DENIED;
}

/* Has the cleanup thread fence the next epoch, so that the server can forget the reply. */
static void acknowledge(struct server *server, struct session session)
{
    struct change *change = NULL;
    error_free(change_begin(server, &(struct targets){.effect = EFFECT_NONE}, &change));
    if (!change)
        return;
    change->session = (struct session){session.id, session.epoch + 1};
    change->is_in_doubt = true;
    change_leave(server, change);
}

static gpupool_error *attempt_change(struct call_context *context, struct change *change,
                                     const struct outgoing *outgoing, struct session session,
                                     struct rpc_attempt *attempt)
{
    INVARIANT(change->is_running);
    /* A second session would take the place of one that still has to be fenced. */
    INVARIANT(!change_can_be_fenced(change));
    *attempt = session_attempt(session);
    gpupool_error *error = send_unlocked(context, outgoing, attempt);

    bool is_over = attempt->is_answered && !(session.id && may_be_cut_off(attempt->answer));
    if (attempt->may_have_arrived && !is_over) {
        change->session = session;
        change->is_in_doubt = true;
    } else if (session.id && attempt->reply_bytes > LARGE_REPLY_BYTES) {
        acknowledge(context->server, session);
    } else {
        session_give(context->server, session);
    }
    return error;
}

static gpupool_error *recover_forgotten(const struct call_context *context, struct change *change,
                                        const struct outgoing *outgoing, bool *out_is_done)
{
    if (!outgoing->call)
        return NULL;
    switch (change->targets.effect) {
    case EFFECT_ALLOCATE:
        return forgotten_find_allocated(context, change->session, outgoing->call->request,
                                        outgoing->out, out_is_done);
    case EFFECT_HOLD:
    case EFFECT_OPEN:
        return forgotten_set_aside(context->server, change);
    case EFFECT_WRAP:
        /* The memory is the caller's own, so nothing is lost by wrapping it afresh. */
        TRY(undo_forgotten(context, &change->targets, change->session));
        (void)regain_room(context);
        return NULL;
    default:
        return NULL;
    }
}

/* Settles a doubt for the thread that is still making the change, and can use what it did. A stream
 * that broke may have succeeded in part, and a sequel has failed, so those are sent again. */
static gpupool_error *recover(const struct call_context *context, struct change *change,
                              const struct outgoing *outgoing, bool *out_is_done)
{
    PbFenceResponse *fence = NULL;
    TRY(session_fence(context, change->session, &fence));
    gpupool_error *error = NULL;
    *out_is_done = outgoing->call && !outgoing->sequel && fence->outcome == CALL_OUTCOME(SUCCEEDED);
    if (*out_is_done && outgoing->out)
        error = wire_unpack_flat(fence->reply.data, fence->reply.len, outgoing->call->reply_type,
                                 outgoing->out);
    if (fence->outcome == CALL_OUTCOME(FORGOTTEN))
        error = recover_forgotten(context, change, outgoing, out_is_done);
    if (!error)
        end_doubt(context->server, change, fence);
    wire_free(fence);
    return error;
}

/* A wait for a name is not begun anew, or it might never end. Its caller asks again as it likes. */
static void end_wait_of(const struct change *change, const struct outgoing *outgoing)
{
    if (!outgoing->call || change->targets.effect != EFFECT_OPEN)
        return;
    const PbOpenNameRequest *request = outgoing->call->request;
    if (request->max_wait)
        *request->max_wait = pb_duration(1);
}

/* Sets *out_was_room_kept if an attempt begins while an earlier change may keep room. */
static gpupool_error *make(struct call_context context, struct change *change,
                           const struct outgoing *outgoing, bool *out_was_room_kept)
{
    for (struct retry retry = {0};; end_wait_of(change, outgoing)) {
        struct session session;
        struct rpc_attempt attempt;
        if (effect_creates(change->targets.effect) && changes_first_keeping_room(context.server))
            *out_was_room_kept = true;
        TRY(await_turn(&context, &change->targets));
        TRY(session_take(&context, &session));
        gpupool_error *error = attempt_change(&context, change, outgoing, session, &attempt);
        if ((change->is_in_doubt && !change_can_be_fenced(change)) ||
            !retry_unlocked(&retry, &context, &attempt, &error))
            return error;

        bool is_done = false;
        if (change->is_in_doubt)
            error = recover(&context, change, outgoing, &is_done);
        if (error_is(error, STATUS_UNSUPPORTED))
            return error_restate(error, STATUS_UNAVAILABLE,
                                 "the call got no answer, and an older daemon has taken over");
        if (error || is_done)
            return error;
    }
}

static bool lacks_room(const gpupool_error *error)
{
    return error_is(error, STATUS_OUT_OF_MEMORY) || error_is(error, STATUS_QUOTA_EXCEEDED) ||
           error_is(error, STATUS_LIMIT_EXCEEDED);
}

/* Only a call that would fail otherwise waits for room that earlier ones keep. */
static gpupool_error *make_with_room(struct call_context context, struct change *change,
                                     const struct outgoing *outgoing)
{
    bool was_room_kept = false;
    gpupool_error *error = make(context, change, outgoing, &was_room_kept);
    if (!was_room_kept || !lacks_room(error) || change->is_in_doubt || !regain_room(&context))
        return error;
    error_free(error);
    return make(context, change, outgoing, &was_room_kept);
}

static gpupool_error *make_and_leave(struct call_context context, struct change *change,
                                     const struct outgoing *outgoing)
{
    change->is_running = true;
    gpupool_error *error = make_with_room(context, change, outgoing);
    forgotten_leave(context.server, change, !error);
    if (!error)
        change_note_success(context.server, change);
    if (error_is(error, STATUS_INVALID_ARGUMENT))
        change->is_owed = false;
    change_leave(context.server, change);
    return error;
}

static gpupool_error *give_up(const struct call_context *context, struct change *change)
{
    const struct targets *targets = &change->targets;
    INVARIANT(change->is_owed && targets->leases.count == 1);
    uint64_t lease_id = targets->leases.items[0], timeout = context->server->client->timeout;
    PbFreeRequest free_request = pb_free_request();
    PbDeleteNameRequest abandon_request = pb_delete_name_request();
    PbReleaseLeaseRequest release_request = pb_release_lease_request();
    struct rpc_unary call;
    if (targets->effect == EFFECT_FREE) {
        free_request.lease_id = lease_id;
        free_request.allocation_ids = targets->allocations.items;
        free_request.n_allocation_ids = targets->allocations.count;
        call = UNARY(free, &free_request, timeout);
    } else if (targets->effect == EFFECT_ABANDON) {
        abandon_request.writer_lease_id = lease_id;
        abandon_request.name = (char *)targets->name;
        call = UNARY(delete_name, &abandon_request, timeout);
    } else {
        INVARIANT(targets->effect == EFFECT_RELEASE);
        release_request.lease_id = lease_id;
        call = UNARY(release_lease, &release_request, timeout);
    }
    return make_and_leave(*context, change, &(struct outgoing){.call = &call});
}

/* A call that changes nothing can be sent again without a fence. */
static gpupool_error *send_read_only(struct call_context context, const struct targets *targets,
                                     const struct outgoing *outgoing)
{
    TRY(await_turn(&context, targets));
    struct retry retry = {0};
    struct rpc_attempt attempt;
    gpupool_error *error;
    do {
        attempt = (struct rpc_attempt){0};
        error = send_unlocked(&context, outgoing, &attempt);
    } while (retry_unlocked(&retry, &context, &attempt, &error));
    return error;
}

static gpupool_error *send_in_order(struct call_context context, const struct targets *targets,
                                    const struct outgoing *outgoing)
{
    if (!effect_changes(targets->effect))
        return send_read_only(context, targets, outgoing);
    struct change *change = NULL;
    TRY(change_begin(context.server, targets, &change));
    return make_and_leave(context, change, outgoing);
}

static struct call_context context_on(struct server *server, enum channel channel, uint64_t timeout)
{
    INVARIANT(client_is_locked(server->client));
    return (struct call_context){server, channel, monotonic_ns() + timeout, .may_wait = true};
}

gpupool_error *ordering_call(struct server *server, const struct rpc_unary *call,
                             const struct sequel *sequel, void *out)
{
    struct targets_storage storage;
    struct targets targets = targets_of(call->request, &storage);
    return send_in_order(context_on(server, CHANNEL_CONTROL, call->timeout), &targets,
                         &(struct outgoing){.call = call, .out = out, .sequel = sequel});
}

gpupool_error *ordering_copy(struct server *server, const struct targets *targets,
                             const struct bulk_copy *copy)
{
    struct call_context context = context_on(server, CHANNEL_BULK, server->client->timeout);
    context.copy = copy;
    return send_in_order(context, targets, &(struct outgoing){.copy = copy});
}

gpupool_error *ordering_make(struct server *server, struct change *change,
                             const struct rpc_unary *call, void *out)
{
    INVARIANT(change->is_running);
    return make_and_leave(context_on(server, CHANNEL_CONTROL, call->timeout), change,
                          &(struct outgoing){.call = call, .out = out});
}

gpupool_error *ordering_give_up(struct server *server, struct change *change)
{
    INVARIANT(change->is_running);
    struct call_context context = context_on(server, CHANNEL_CONTROL, server->client->timeout);
    return give_up(&context, change);
}

gpupool_error *ordering_clean_up(struct server *server, struct change *change)
{
    INVARIANT(is_on_thread(server->cleanup_thread.thread) && !change->is_running);
    struct call_context context = context_on(server, CHANNEL_CONTROL, server->client->timeout);
    context.may_wait = false;
    return advance(&context, change);
}
