#include "server/direct/turn.h"

#include <stdlib.h>

#include "server/direct/calls.h"
#include "server/direct/copies.h"
#include "server/direct/hello.h"
#include "server/direct/inbox.h"

/* Small steps are those of tiny ranges or frames. This bounds the time that they take in a turn. */
enum { MAX_STEPS = 64 };

/* ---- The start and the end ---- */

struct peer *peer_new(struct direct_context *context, struct inbox *inbox,
                      struct connection_table *table, struct connection *connection)
{
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    peer->context = context;
    peer->inbox = inbox;
    peer->table = table;
    peer->connection = connection;
    peer->review_count = context->review_count;
    peer_expect(peer, PHASE_HELLO, &peer->hello, sizeof peer->hello);
    link_open(&peer->link, connection->fd);
    context->counters->open_direct++;
    return peer;
}

void peer_start(struct peer *peer, const struct interrupter *interrupter)
{
    struct connection *connection = peer->connection;
    struct link *link = &peer->link;
    connection_take(connection, interrupter);
    if (connection->is_unix)
        link->socket.interrupter = interrupter;
    else
        socket_end_keep_alive(&link->socket);
    if (connection->uses_tls && !tls_end_open(&link->tls, connection->tls_session, &link->socket))
        peer->is_gone = true;
}

void peer_close(struct peer *peer)
{
    INVARIANT(peer->is_gone && !peer->is_closed);
    peer->is_closed = true;
    SUBTRACT(peer->context->counters->open_direct, 1);
    connection_table_close(peer->table, peer->connection);
}

void peer_free(struct peer *peer)
{
    INVARIANT(peer->is_closed && !peer_has_call(peer));
    inbox_forget(peer);
    hello_undo(peer);
    link_close(&peer->link);
    connection_free(peer->connection);
    free(peer->request_bytes);
    free(peer);
}

/* ---- Steps ---- */

static bool has_ranges(const struct frame *frame)
{
    return frame->code == DIRECT_write || frame->code == DIRECT_read;
}

/* Why a frame cannot begin a call, or NULL. */
static const char *find_fault(const struct frame *frame)
{
    if (frame->kind != FRAME_CALL)
        return "a frame that is not a CALL came between calls";
    if (frame->code >= DIRECT_CALL_COUNT || !(calls_served() >> frame->code & 1))
        return "it made a call that the hello did not list";
    if (frame->size > direct_request_limit(frame->code))
        return "its request is over the limit";
    if (has_ranges(frame) && frame->size % sizeof(struct direct_range) != 0)
        return "its request is not a list of ranges";
    return NULL;
}

static void await_call(struct peer *peer)
{
    peer_expect(peer, PHASE_IDLE, &peer->frame, sizeof peer->frame);
}

static enum step_result receive_frame(struct peer *peer)
{
    if (!peer_receive(peer))
        return STEP_WAITS;
    if (peer->offered_ring.memory) {
        hello_settle_ring(peer);
        if (link_has_ring(&peer->link)) {
            await_call(peer);
            return STEP_GOES_ON;
        }
    }
    const char *fault = find_fault(&peer->frame);
    if (fault) {
        peer_reject(peer, fault);
        return STEP_GOES_ON;
    }
    peer->request_bytes = malloc(peer->frame.size + 1);
    if (peer->request_bytes)
        peer_expect(peer, PHASE_REQUEST, peer->request_bytes, peer->frame.size);
    else
        peer->is_gone = true;
    return STEP_GOES_ON;
}

static enum step_result receive_request(struct peer *peer)
{
    if (!peer_receive(peer))
        return STEP_WAITS;
    peer->phase = PHASE_RUNNING;
    peer->data = (struct frame){0};
    if (call_sends_data(&peer->frame))
        copy_expect_data(peer);

    gpupool_error *error = peer_begin_call(peer);
    if (error)
        caller_finish(&peer->call.caller, error, NULL);
    else if (call_is_copy(&peer->frame))
        copy_begin(peer);
    else
        peer_run_call(peer);
    free(peer->request_bytes);
    peer->request_bytes = NULL;
    return STEP_GOES_ON;
}

static enum step_result await_result(struct peer *peer)
{
    if (!peer->is_signalled)
        return STEP_WAITS;
    atomic_store_explicit(&peer->is_signalled, false, memory_order_relaxed);
    peer_conclude_call(peer);
    peer->phase = PHASE_ANSWER;
    return STEP_GOES_ON;
}

static enum step_result send_answer(struct peer *peer)
{
    bool is_sent =
        peer->is_gone || (peer_send(peer, &peer->outgoing_progress, false) &&
                          peer_send(peer, &peer->outgoing_header, false) &&
                          peer_send(peer, &peer->outgoing_body, true) && link_flush(&peer->link));
    if (!is_sent)
        return STEP_WAITS;
    peer_end_call(peer);
    if (copy_expects_data(peer))
        peer->phase = PHASE_SKIPPING;
    else
        await_call(peer);
    return STEP_YIELDS;
}

static enum step_result skip_data(struct peer *peer)
{
    if (copy_expects_data(peer))
        return copy_skip(peer);
    await_call(peer);
    return STEP_GOES_ON;
}

static enum step_result take_step(struct peer *peer)
{
    switch (peer->phase) {
    case PHASE_HELLO:
        return hello_receive(peer);
    case PHASE_TOKEN:
        return hello_answer(peer);
    case PHASE_IDLE:
        return receive_frame(peer);
    case PHASE_REQUEST:
        return receive_request(peer);
    case PHASE_RUNNING:
        return await_result(peer);
    case PHASE_WRITING:
        return copy_write(peer);
    case PHASE_READING:
        return copy_read(peer);
    case PHASE_ANSWER:
        return send_answer(peer);
    default:
        return skip_data(peer);
    }
}

/* ---- A turn ---- */

bool peer_has_call(const struct peer *peer)
{
    return peer->call.caller.call != NULL;
}

static bool is_in_copy(const struct peer *peer)
{
    return peer->phase == PHASE_WRITING || peer->phase == PHASE_READING;
}

bool peer_waits_for_operation(const struct peer *peer)
{
    return peer->phase == PHASE_RUNNING || (is_in_copy(peer) && peer->flow.is_at_device);
}

static bool is_sending(const struct peer *peer)
{
    return peer->phase == PHASE_READING || peer->phase == PHASE_ANSWER;
}

bool peer_is_ring_ready(struct peer *peer)
{
    if (peer_waits_for_operation(peer))
        return false;
    return is_sending(peer) ? ring_can_send(&peer->link.ring) : ring_can_receive(&peer->link.ring);
}

static void review_after_reload(struct peer *peer)
{
    uint64_t review_count = peer->context->review_count;
    if (peer->review_count == review_count)
        return;
    peer->review_count = review_count;
    peer->is_withdrawn = peer->tenant && !hello_still_holds(peer);
    peer_review_call(peer);
}

static void note_if_gone(struct peer *peer)
{
    if (peer->link.ring.is_broken && !peer->is_gone)
        peer_reject(peer, "its ring makes no sense");
    if (link_has_ended(&peer->link) || (peer->context->stop_deadline && !peer_has_call(peer)))
        peer->is_gone = true;
    if (peer->is_gone)
        peer->is_cancelled = true;
}

enum step_result peer_take_turn(struct peer *peer)
{
    enum step_result step = STEP_GOES_ON;
    inbox_begin_turn(peer);
    review_after_reload(peer);
    note_if_gone(peer);
    for (int count = 0; step == STEP_GOES_ON && count < MAX_STEPS; count++) {
        if (peer->is_gone && !peer_has_call(peer))
            break;
        bool was_gone = peer->is_gone;
        step = take_step(peer);
        if (step != STEP_WAITS)
            peer->has_progressed = true;
        note_if_gone(peer);
        if (peer->is_gone && !was_gone)
            step = STEP_GOES_ON;
    }
    inbox_end_turn();

    /* A receive may leave bytes in the socket, of which no event would tell again. */
    bool has_unread_bytes = !link_has_ring(&peer->link) && !peer->link.socket.is_drained &&
                            !is_sending(peer) && !peer_waits_for_operation(peer);
    return step == STEP_WAITS && !has_unread_bytes ? STEP_WAITS : STEP_YIELDS;
}
