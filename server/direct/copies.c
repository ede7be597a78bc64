#include "server/direct/copies.h"

#include "server/direct/calls.h"
#include "server/direct/inbox.h"
#include "server/handlers/cache_service.h"
#include "server/handlers/handlers.h"

/* After a step of this size, others have their turn. */
#define LARGE_STEP_BYTES (64 * KIB)
#define PROGRESS_INTERVAL (50 * MILLISECOND)

static enum step_result step_after(size_t moved_bytes)
{
    if (moved_bytes == 0)
        return STEP_WAITS;
    return moved_bytes < LARGE_STEP_BYTES ? STEP_GOES_ON : STEP_YIELDS;
}

/* ---- The flow ---- */

static bool read_range(const void *items, size_t index, struct range_request *out)
{
    const struct direct_range *range = (const struct direct_range *)items + index;
    *out = (struct range_request){.lease_id = range->lease_id,
                                  .allocation_id = range->allocation_id,
                                  .offset = range->offset,
                                  .size_bytes = range->size_bytes};
    return true;
}

static void on_device_done(void *call)
{
    inbox_signal(call);
}

static gpupool_error *open_values(struct peer *peer)
{
    struct call *call = &peer->call;
    bool is_put = peer->frame.code == DIRECT_put_values;
    TRY(peer_unpack_request(peer));
    struct keys_request keys = is_put ? decode_put(call->request) : decode_get(call->request);
    return value_stream_open(&peer->values, &call->caller, is_put ? CACHE_PUT : CACHE_GET, &keys,
                             true);
}

void copy_begin(struct peer *peer)
{
    bool is_write = call_sends_data(&peer->frame);
    struct flow_request request = {.use = is_write ? RANGES_TO_WRITE : RANGES_TO_READ,
                                   .on_device_done = on_device_done};
    if (peer->frame.code == DIRECT_write || peer->frame.code == DIRECT_read) {
        request.ranges = (struct range_list){
            peer->request_bytes, peer->frame.size / sizeof(struct direct_range), read_range};
    } else {
        gpupool_error *error = open_values(peer);
        if (error) {
            caller_finish(&peer->call.caller, error, NULL);
            return;
        }
        request.values = &peer->values;
    }
    peer->phase = is_write ? PHASE_WRITING : PHASE_READING;
    flow_begin(&peer->flow, &peer->call.caller, &request);
}

static void resume_if_signalled(struct peer *peer)
{
    if (peer->flow.is_at_device && atomic_exchange(&peer->is_signalled, false))
        flow_resume(&peer->flow);
}

/* Not while the device has a chunk: no byte may land after the answer. */
static enum step_result finish_copy(struct peer *peer)
{
    if (peer->flow.is_at_device)
        return STEP_WAITS;
    gpupool_error *error = flow_end(&peer->flow);
    if (peer->flow.request.values) {
        value_stream_finish(&peer->values, error);
    } else if (peer->phase == PHASE_WRITING) {
        PbWriteResponse response = pb_write_response();
        response.written_bytes = peer->flow.landed_bytes;
        caller_reply(&peer->call.caller, error, &response);
    } else {
        caller_finish(&peer->call.caller, error, NULL);
    }
    peer->phase = PHASE_RUNNING;
    return STEP_GOES_ON;
}

/* ---- Write ---- */

void copy_expect_data(struct peer *peer)
{
    peer->incoming = (struct byte_cursor){(uint8_t *)&peer->data, sizeof peer->data};
}

static bool lacks_header(const struct peer *peer)
{
    return peer->incoming.size > 0;
}

bool copy_expects_data(const struct peer *peer)
{
    return call_sends_data(&peer->frame) && (lacks_header(peer) || peer->data.size > 0);
}

/* Whether the frame has bytes left or not, it goes on to the next one if there is any. */
static void note_received(struct peer *peer, size_t count)
{
    SUBTRACT(peer->data.size, (uint32_t)count);
    if (peer->data.size == 0 && !(peer->data.flags & FRAME_IS_LAST))
        copy_expect_data(peer);
}

static enum step_result receive_header(struct peer *peer)
{
    if (!peer_receive(peer))
        return STEP_WAITS;
    if (peer->data.kind != FRAME_DATA || peer->data.size > PIECE_BYTES)
        peer_reject(peer, "a Write has something other than a DATA frame of at most 1 MiB");
    else
        note_received(peer, 0);
    return STEP_GOES_ON;
}

static size_t receive_bytes(void *link, const struct iovec *parts, size_t count)
{
    return link_receive_parts(link, parts, count);
}

/* It never waits. What finds no room goes with the next one, or ahead of the ANSWER. */
static void tell_progress(struct peer *peer)
{
    static const struct frame progress = {.kind = FRAME_PROGRESS};
    uint64_t now = monotonic_ns();
    if (now - peer->call.told_progress_at < PROGRESS_INTERVAL)
        return;
    peer->call.told_progress_at = now;
    if (peer->outgoing_progress.size == 0)
        peer->outgoing_progress = (struct byte_cursor){(uint8_t *)&progress, sizeof progress};
    (void)peer_send(peer, &peer->outgoing_progress, true);
    (void)link_flush(&peer->link);
}

enum step_result copy_write(struct peer *peer)
{
    struct flow *flow = &peer->flow;
    resume_if_signalled(peer);
    bool can_move = flow_can_move(flow);
    if (flow->error || peer->is_cancelled || !copy_expects_data(peer))
        return finish_copy(peer);
    if (lacks_header(peer))
        return receive_header(peer);
    if (peer->data.size > flow->left_bytes) {
        peer_reject(peer, "a Write has more bytes than its ranges");
        return STEP_GOES_ON;
    }
    if (!can_move)
        return STEP_WAITS;
    size_t count =
        flow_move(flow, peer->data.size, (struct byte_mover){receive_bytes, &peer->link});
    note_received(peer, count);
    if (count > 0 && flow->left_bytes > 0 && peer->frame.flags & FRAME_WANTS_PROGRESS)
        tell_progress(peer);
    return flow->error ? STEP_GOES_ON : step_after(count);
}

enum step_result copy_skip(struct peer *peer)
{
    if (lacks_header(peer))
        return receive_header(peer);
    uint8_t unused[LARGE_STEP_BYTES];
    size_t count = link_receive(&peer->link, unused, min_u64(peer->data.size, sizeof unused));
    note_received(peer, count);
    return step_after(count);
}

/* ---- Read ---- */

static size_t send_bytes(void *link, const struct iovec *parts, size_t count)
{
    _Static_assert((int)MAX_PIECE_RANGES <= (int)LINK_MAX_PARTS, "a piece goes in one call");
    return link_send_parts(link, parts, count, false);
}

/* A frame has promised its size, so it is filled up with zeros if the flow fails within it. */
static size_t send_rest_of_frame(struct peer *peer)
{
    static const uint8_t zeros[4 * KIB];
    if (flow_can_move(&peer->flow))
        return flow_move(&peer->flow, peer->data.size,
                         (struct byte_mover){send_bytes, &peer->link});
    if (peer->flow.error)
        return link_send(&peer->link, zeros, min_u64(peer->data.size, sizeof zeros), false);
    return 0;
}

enum step_result copy_read(struct peer *peer)
{
    struct flow *flow = &peer->flow;
    resume_if_signalled(peer);
    bool can_move = flow_can_move(flow);
    if (peer->is_gone)
        return finish_copy(peer);
    if (!peer_send(peer, &peer->outgoing_header, false))
        return STEP_WAITS;
    if (peer->data.size > 0) {
        bool had_failed = flow->error != NULL;
        size_t count = send_rest_of_frame(peer);
        SUBTRACT(peer->data.size, (uint32_t)count);
        return flow->error && !had_failed ? STEP_GOES_ON : step_after(count);
    }
    if (flow->error || flow->left_bytes == 0)
        return finish_copy(peer);
    if (!can_move)
        return STEP_WAITS;
    peer->data = (struct frame){.kind = FRAME_DATA,
                                .size = (uint32_t)min_u64(flow->left_bytes, PIECE_BYTES)};
    peer->outgoing_header = (struct byte_cursor){(uint8_t *)&peer->data, sizeof peer->data};
    return STEP_GOES_ON;
}
