#include "server/direct/calls.h"

#include <stdlib.h>

#include "common/rpc/direct/flat_stats.h"
#include "common/rpc/listener/tls.h"
#include "common/text.h"
#include "server/direct/inbox.h"
#include "server/handlers/encode_stats.h"
#include "server/handlers/handlers.h"
#include "server/handlers/security.h"
#include "server/node/admission.h"
#include "server/node/sessions.h"

/* ---- Answers ---- */

static void *share_answer(void *handle)
{
    struct answer *answer = handle;
    answer->references++;
    return answer;
}

static gpupool_error *read_answer(void *handle, void *target)
{
    const struct answer *answer = handle;
    memcpy(target, answer->bytes, answer->size);
    return NULL;
}

static void release_answer(void *handle)
{
    struct answer *answer = handle;
    if (!answer || --answer->references > 0)
        return;
    free(answer->bytes);
    free(answer);
}

/* ---- The transport ---- */

static struct peer_text read_authorization(const void *call)
{
    const struct peer *peer = call;
    if (peer->authorization_bytes == 0)
        return (struct peer_text){0};
    return (struct peer_text){peer->authorization, peer->authorization_bytes};
}

static enum security read_security(const void *call, struct certificate_visitor visitor)
{
    const struct peer *peer = call;
    return decode_security(tls_describe(peer->connection, pass_name_on, &visitor));
}

static void describe_peer(const void *call, char out[ADDRESS_BYTES])
{
    const struct peer *peer = call;
    text_copy(out, ADDRESS_BYTES, peer->connection->peer);
}

static bool is_cancelled(const void *call)
{
    const struct peer *peer = call;
    return peer->is_cancelled;
}

static void cancel(void *call)
{
    struct peer *peer = call;
    peer->is_cancelled = true;
    inbox_add(peer);
}

static void drop_request(void *call)
{
    struct peer *peer = call;
    wire_free(peer->call.request);
    peer->call.request = NULL;
}

static uint64_t count_request(void *call, _Atomic uint64_t *total)
{
    struct peer *peer = call;
    uint64_t bytes = peer->call.caller.request_bytes;
    INVARIANT(!peer->call.counted_in);
    peer->call.counted_in = total;
    return atomic_fetch_add(total, bytes) + bytes;
}

/* It only keeps the result. The loop does the rest, so that nothing else here needs a lock. */
static void finish(void *call, gpupool_error *error, struct reply *reply)
{
    struct peer *peer = call;
    if (!error) {
        peer->call.answer->size = reply->size;
        peer->call.answer->bytes = reply_take(reply);
    }
    peer->call.error = error;
    inbox_signal(peer);
}

static const struct transport transport = {
    .evidence = {.authorization = read_authorization, .security = read_security},
    .describe_peer = describe_peer,
    .is_cancelled = is_cancelled,
    .cancel = cancel,
    .drop_request = drop_request,
    .count_request = count_request,
    .finish = finish,
};

struct caller peer_as_caller(struct peer *peer)
{
    return (struct caller){.node = peer->context->node, .transport = &transport, .call = peer};
}

/* ---- The calls ---- */

static void handle_flat_stats(const struct caller *caller, const void *message)
{
    const PbGetMemoryStatsRequest *request = message;
    struct device_stats stats;
    gpupool_error *error = node_get_memory_stats(caller, request->device, &stats);
    if (error) {
        caller_finish(caller, error, NULL);
        return;
    }
    struct stats_view view;
    struct reply reply = {0};
    struct flat_stats *flat = (struct flat_stats *)reply_extend(&reply, sizeof *flat);
    view_brief_stats(&view, &stats);
    if (flat)
        flat_stats_pack(&view.message, flat);
    caller_finish(caller, NULL, &reply);
}

#define ENTRY(number, rpc) [number] = {true, OPERATION_##rpc, PB_TYPE(rpc##_request), handle_##rpc},

static const struct entry {
    bool is_served;
    enum operation operation;
    const ProtobufCMessageDescriptor *request_type;
    handler *handle;
} entries[DIRECT_CALL_COUNT] = {
    [DIRECT_write] = {true, OPERATION_write, NULL, NULL},
    [DIRECT_read] = {true, OPERATION_read, NULL, NULL},
    [DIRECT_put_values] = {true, OPERATION_put_values, PB_TYPE(put_values_request), NULL},
    [DIRECT_get_values] = {true, OPERATION_get_values, PB_TYPE(get_values_request), NULL},
    [DIRECT_flat_stats] = {true, OPERATION_get_memory_stats, PB_TYPE(get_memory_stats_request),
                           handle_flat_stats},
    DIRECT_RPCS(ENTRY)};

uint64_t calls_served(void)
{
    uint64_t bits = 0;
    for (unsigned number = 0; number < DIRECT_CALL_COUNT; number++)
        if (entries[number].is_served)
            bits |= UINT64_C(1) << number;
    return bits;
}

gpupool_error *peer_begin_call(struct peer *peer)
{
    struct call *call = &peer->call;
    struct caller *caller = &call->caller;
    INVARIANT(peer->frame.code < DIRECT_CALL_COUNT && entries[peer->frame.code].is_served);
    atomic_store_explicit(&peer->is_cancelled, false, memory_order_relaxed);
    peer->connection->call_count++;
    call->arrived_at = monotonic_ns();
    call->told_progress_at = call->arrived_at;
    *caller = peer_as_caller(peer);
    caller->operation = entries[peer->frame.code].operation;
    caller->is_part = peer->frame.flags & FRAME_IS_PART;
    TRY(admission_begin(caller));
    call->is_admitted = true;
    /* The connection is charged to its first tenant. The client will make another. */
    if (caller->tenant != peer->tenant) {
        peer->is_gone = true;
        return error_new(STATUS_CANCELLED, "the caller has become another tenant");
    }

    call->answer = malloc(sizeof *call->answer);
    if (!call->answer)
        return error_no_memory();
    *call->answer = (struct answer){.references = 1};

    caller->origin = (struct origin){peer->frame.session_id, peer->frame.epoch};
    if (!caller->origin.session_id && !caller->origin.epoch)
        return NULL;
    TRY(session_check_caller(caller));
    return session_begin_call(caller, &call->session);
}

gpupool_error *peer_unpack_request(struct peer *peer)
{
    struct call *call = &peer->call;
    TRY(wire_unpack_flat(peer->request_bytes, peer->frame.size,
                         entries[peer->frame.code].request_type, &call->request));
    call->caller.request_bytes = wire_footprint(call->request);
    return NULL;
}

void peer_run_call(struct peer *peer)
{
    struct call *call = &peer->call;
    gpupool_error *error = peer_unpack_request(peer);
    if (error)
        caller_finish(&call->caller, error, NULL);
    else
        entries[peer->frame.code].handle(&call->caller, call->request);
}

void peer_review_call(struct peer *peer)
{
    struct call *call = &peer->call;
    if (!call->is_admitted || call->refusal || peer->phase == PHASE_ANSWER)
        return;
    call->refusal = admission_review(&call->caller);
    if (call->refusal)
        peer->is_cancelled = true;
}

/* ---- The end ---- */

static void leave_session(struct call *call)
{
    static const struct kept_reply_ops ops = {share_answer, read_answer, release_answer};
    struct kept_reply kept = {0};
    if (!call->error)
        kept = (struct kept_reply){&ops, share_answer(call->answer), call->answer->size};
    session_end_call(call->session, kept);
}

void peer_conclude_call(struct peer *peer)
{
    struct call *call = &peer->call;
    /* A fence learns what the call really did, even if it was cut off too late to stop it. */
    if (call->session)
        leave_session(call);
    if (peer->is_cancelled && !call->refusal)
        call->refusal = caller_check_cancelled(&call->caller);

    const gpupool_error *error = call->refusal ? call->refusal : call->error;
    enum status status = error ? error->status : STATUS_OK;
    call_counters_add(&call->caller.node->call_counters[call->caller.operation], status,
                      monotonic_ns() - call->arrived_at);
    peer->context->counters->direct_calls++;

    peer->outgoing_body = (struct byte_cursor){0};
    if (error) {
        admission_note_error(&call->caller, error);
        peer->outgoing_body =
            (struct byte_cursor){(uint8_t *)error->message, strlen(error->message)};
    } else {
        peer->outgoing_body = (struct byte_cursor){call->answer->bytes, call->answer->size};
    }
    peer->answer = (struct frame){
        .kind = FRAME_ANSWER, .code = (uint8_t)status, .size = (uint32_t)peer->outgoing_body.size};
    peer->outgoing_header = (struct byte_cursor){(uint8_t *)&peer->answer, sizeof peer->answer};
}

void peer_end_call(struct peer *peer)
{
    struct call *call = &peer->call;
    if (call->is_admitted)
        admission_end(&call->caller);
    if (call->counted_in)
        SUBTRACT(*call->counted_in, call->caller.request_bytes);
    SUBTRACT(peer->connection->call_count, 1);
    wire_free(call->request);
    release_answer(call->answer);
    error_free(call->error);
    error_free(call->refusal);
    *call = (struct call){0};
}
