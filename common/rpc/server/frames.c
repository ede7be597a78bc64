#include "common/rpc/server/frames.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* RFC 9113. */
enum { DATA = 0, HEADERS = 1, RST_STREAM = 3, WINDOW_UPDATE = 8, CONTINUATION = 9 };
enum { END_STREAM = 1, END_HEADERS = 4 };
enum { TYPE_AT = 3, FLAGS_AT = 4, STREAM_AT = 5, PREFACE_BYTES = 24 };

/* What gRPC spends on a call with the most headers that it takes, and on answering a frame. */
enum { STREAM_COST = 24 * KIB, FRAME_COST = 256 };

struct stream {
    struct stream_state state;
    RB_ENTRY(stream) in_frames;
    uint64_t held_bytes;
    uint64_t header_cost;
    int64_t unread_bytes; /* Sent, less the window that gRPC has given back. */
    uint8_t prefix[MESSAGE_PREFIX_BYTES];
    size_t prefix_bytes;
    uint32_t body_bytes; /* Of the latest message, so far. */
};

static uint32_t big_endian(const uint8_t *bytes, size_t count)
{
    uint32_t value = 0;
    for (size_t i = 0; i < count; i++)
        value = value << 8 | bytes[i];
    return value;
}

static uint32_t payload_size(const struct frame *frame)
{
    return big_endian(frame->header, TYPE_AT);
}

static uint32_t stream_id(const struct frame *frame)
{
    return big_endian(frame->header + STREAM_AT, 4) & INT32_MAX;
}

static void append(struct byte_cursor *out, const void *bytes, size_t count)
{
    INVARIANT(count <= out->size);
    memcpy(out->bytes, bytes, count);
    cursor_advance(out, count);
}

static void move(struct byte_cursor *in, struct byte_cursor *out, size_t count)
{
    append(out, in->bytes, count);
    cursor_advance(in, count);
}

/* ---- Streams ---- */

static int compare_streams(const struct stream *a, const struct stream *b)
{
    return compare_u64(a->state.id, b->state.id);
}

TREE_DEFINE(stream_tree, stream, in_frames, compare_streams)

static struct stream *find_stream(const struct frames *frames, uint32_t id)
{
    return RB_FIND(stream_tree, &frames->streams, &(struct stream){.state.id = id});
}

/* gRPC gives the window back for a message that it is gathering, though it still has the bytes. */
static void recount(struct frames *frames, struct stream *stream)
{
    uint64_t unread = stream->unread_bytes > 0 ? (uint64_t)stream->unread_bytes : 0;
    SUBTRACT(frames->held_bytes, stream->held_bytes);
    stream->held_bytes = stream->header_cost + max_u64(unread, stream->body_bytes);
    frames->held_bytes += stream->held_bytes;
}

static struct stream *open_stream(struct frames *frames, uint32_t id)
{
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    stream->state.id = id;
    RB_INSERT(stream_tree, &frames->streams, stream);
    frames->last_stream_id = id;
    frames->unlabelled_id = id;
    return stream;
}

static void close_stream(struct frames *frames, struct stream *stream)
{
    SUBTRACT(frames->held_bytes, stream->held_bytes);
    RB_REMOVE(stream_tree, &frames->streams, stream);
    free(stream);
}

static void count_transient(struct frames *frames, uint64_t bytes)
{
    frames->transient_bytes += bytes;
    frames->held_bytes += bytes;
}

void frames_forget_transient(struct frames *frames)
{
    SUBTRACT(frames->held_bytes, frames->transient_bytes);
    frames->transient_bytes = 0;
}

void frames_clear(struct frames *frames)
{
    while (!RB_EMPTY(&frames->streams))
        close_stream(frames, RB_ROOT(&frames->streams));
    frames_forget_transient(frames);
    INVARIANT(frames->held_bytes == 0);
}

/* ---- From the peer ---- */

/* A literal that stays out of HPACK's table, so that both sides' tables remain alike. */
static void append_label(struct frames *frames, struct byte_cursor *out)
{
    uint32_t id = frames->unlabelled_id;
    INVARIANT(id > frames->last_labelled_id);
    uint8_t header[FRAME_HEADER_BYTES] = {0, 0, STREAM_LABEL_BYTES - FRAME_HEADER_BYTES,
                                          CONTINUATION, END_HEADERS};
    for (int i = 0; i < 4; i++)
        header[STREAM_AT + i] = (uint8_t)(id >> (24 - 8 * i));
    char digits[LABEL_DIGITS + 1];
    (void)snprintf(digits, sizeof digits, "%016" PRIx64 "%08" PRIx32, frames->key, id);
    append(out, header, sizeof header);
    append(out, (uint8_t[]){0, sizeof STREAM_HEADER - 1}, 2);
    append(out, STREAM_HEADER, sizeof STREAM_HEADER - 1);
    append(out, (uint8_t[]){LABEL_DIGITS}, 1);
    append(out, digits, LABEL_DIGITS);
    frames->last_labelled_id = id;
    frames->unlabelled_id = 0;
    frames->owes_label = false;
}

/* A frame is paid for once its header has come, but data as it passes. */
static bool begin_frame(struct frames *frames)
{
    struct frame *frame = &frames->inbound;
    uint8_t type = frame->header[TYPE_AT];
    uint32_t id = stream_id(frame);
    struct stream *stream = find_stream(frames, id);
    if (type == DATA && stream && payload_size(frame) >= FRAME_COST) {
        stream->state.data_frames++;
        return true;
    }
    bool is_new = type == HEADERS && id % 2 == 1 && id > frames->last_stream_id;
    uint64_t cost = is_new ? STREAM_COST : FRAME_COST;
    if (type != DATA)
        cost += payload_size(frame);
    if (!frames->may_pass(frames->context, NULL, cost))
        return false;
    if (is_new) {
        stream = open_stream(frames, id);
        if (!stream)
            return false;
    }

    bool has_headers = type == HEADERS || type == CONTINUATION;
    if (stream && has_headers) {
        stream->header_cost += cost;
        recount(frames, stream);
    } else {
        count_transient(frames, cost);
    }
    if (stream && type == DATA && payload_size(frame))
        stream->state.data_frames++;
    if (stream && type == RST_STREAM) {
        /* Its call may still be queued for the server. */
        count_transient(frames, stream->held_bytes);
        close_stream(frames, stream);
    }
    /* The label must follow a new stream's last headers, so those lose their END_HEADERS. */
    if (has_headers && id && id == frames->unlabelled_id && frame->header[FLAGS_AT] & END_HEADERS) {
        frame->header[FLAGS_AT] &= (uint8_t)~END_HEADERS;
        frames->owes_label = true;
    }
    return true;
}

static bool take_header(struct frames *frames, struct byte_cursor *in, struct byte_cursor *out)
{
    struct frame *frame = &frames->inbound;
    size_t count = min_u64(FRAME_HEADER_BYTES - frame->header_bytes, in->size);
    memcpy(frame->header + frame->header_bytes, in->bytes, count);
    if (frame->header_bytes + count == FRAME_HEADER_BYTES) {
        if (!begin_frame(frames))
            return false;
        append(out, frame->header, FRAME_HEADER_BYTES);
        frame->left_bytes = payload_size(frame);
    }
    frame->header_bytes = (frame->header_bytes + count) % FRAME_HEADER_BYTES;
    cursor_advance(in, count);
    return true;
}

/* Lowers `*count` to the end of the message's prefix or body. A prefix gives the size once whole.
 */
static bool take_data(struct frames *frames, struct stream *stream, const uint8_t *bytes,
                      size_t *count)
{
    struct stream_state state = stream->state;
    bool is_prefix = stream->prefix_bytes < MESSAGE_PREFIX_BYTES;
    if (is_prefix) {
        *count = min_u64(*count, MESSAGE_PREFIX_BYTES - stream->prefix_bytes);
        memcpy(stream->prefix + stream->prefix_bytes, bytes, *count);
        if (stream->prefix_bytes + *count == MESSAGE_PREFIX_BYTES)
            state.message_bytes = big_endian(stream->prefix + 1, 4);
    } else {
        *count = min_u64(*count, state.message_bytes - stream->body_bytes);
    }
    state.data_bytes += *count;
    if (!frames->may_pass(frames->context, &state, *count))
        return false;

    stream->state = state;
    stream->unread_bytes += (int64_t)*count;
    if (is_prefix)
        stream->prefix_bytes += *count;
    else
        stream->body_bytes += (uint32_t)*count;
    if (stream->prefix_bytes == MESSAGE_PREFIX_BYTES && stream->body_bytes == state.message_bytes) {
        stream->prefix_bytes = 0;
        stream->body_bytes = 0;
    }
    recount(frames, stream);
    return true;
}

/* gRPC drops such data, but must see it to keep count of its window. */
static bool take_data_of_closed_stream(struct frames *frames, size_t count)
{
    if (!frames->may_pass(frames->context, NULL, count))
        return false;
    count_transient(frames, count);
    return true;
}

static bool take_payload(struct frames *frames, struct byte_cursor *in, struct byte_cursor *out)
{
    struct frame *frame = &frames->inbound;
    size_t count = min_u64(frame->left_bytes, min_u64(in->size, out->size - STREAM_LABEL_BYTES));
    if (frame->header[TYPE_AT] == DATA) {
        struct stream *stream = find_stream(frames, stream_id(frame));
        if (stream && !take_data(frames, stream, in->bytes, &count))
            return false;
        if (!stream && !take_data_of_closed_stream(frames, count))
            return false;
    }
    move(in, out, count);
    SUBTRACT(frame->left_bytes, (uint32_t)count);
    return true;
}

bool frames_from_peer(struct frames *frames, struct byte_cursor *in, struct byte_cursor *out)
{
    while (in->size && out->size >= FRAME_HEADER_BYTES + STREAM_LABEL_BYTES) {
        if (frames->preface_bytes < PREFACE_BYTES) {
            move(in, out, 1);
            frames->preface_bytes++;
            continue;
        }
        bool is_taken;
        if (frames->inbound.left_bytes)
            is_taken = take_payload(frames, in, out);
        else
            is_taken = take_header(frames, in, out);
        if (!is_taken)
            return false;
        if (frames->owes_label && frames->inbound.left_bytes == 0)
            append_label(frames, out);
    }
    return true;
}

/* ---- From gRPC ---- */

static void end_outbound_frame(struct frames *frames)
{
    const struct frame *frame = &frames->outbound;
    uint8_t type = frame->header[TYPE_AT];
    struct stream *stream = find_stream(frames, stream_id(frame));
    if (!stream)
        return;
    if (type == RST_STREAM || (type == HEADERS && frame->header[FLAGS_AT] & END_STREAM)) {
        close_stream(frames, stream);
    } else if (type == WINDOW_UPDATE) {
        stream->unread_bytes -= frames->window_increment & INT32_MAX;
        recount(frames, stream);
    }
}

void frames_from_grpc(struct frames *frames, const uint8_t *bytes, size_t size)
{
    struct frame *frame = &frames->outbound;
    while (size) {
        size_t count = 1;
        if (frame->header_bytes < FRAME_HEADER_BYTES) {
            frame->header[frame->header_bytes++] = *bytes;
            frame->left_bytes = payload_size(frame);
        } else if (frame->header[TYPE_AT] == WINDOW_UPDATE) {
            frames->window_increment = frames->window_increment << 8 | *bytes;
            frame->left_bytes--;
        } else {
            count = min_u64(frame->left_bytes, size);
            frame->left_bytes -= (uint32_t)count;
        }
        if (frame->header_bytes == FRAME_HEADER_BYTES && frame->left_bytes == 0) {
            end_outbound_frame(frames);
            frame->header_bytes = 0;
        }
        bytes += count;
        size -= count;
    }
}
