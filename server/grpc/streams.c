/* The handlers of the RPCs that stream. The bytes of a copy never pass through protobuf-c. */
#include <stdlib.h>

#include "server/grpc/calls.h"
#include "server/handlers/decode.h"
#include "server/handlers/encode_stats.h"
#include "server/handlers/handlers.h"
#include "server/node/reads.h"
#include "server/node/watchers.h"
#include "server/node/writes.h"

/* ---- Write ---- */

struct write_stream {
    struct write_call call;
    struct rpc_buffer messages[CHUNKS_AT_ONCE];
    size_t receiving_slot;
};

static struct write_stream *stream_of(struct write_call *call)
{
    return CONTAINER_OF(call, struct write_stream, call);
}

static void on_message(void *state, struct rpc_buffer message)
{
    struct write_stream *stream = state;
    stream->messages[stream->receiving_slot] = message;
    write_on_received(&stream->call, message.bytes != NULL);
}

static void receive_message(struct write_call *call, size_t slot)
{
    struct write_stream *stream = stream_of(call);
    INVARIANT(!stream->messages[slot].bytes);
    stream->receiving_slot = slot;
    rpc_call_receive(call->caller.call, on_message, stream);
}

static gpupool_error *decode_message(struct write_call *call, size_t slot)
{
    struct iov_reader whole, data;
    PbWriteRequest *request = NULL;
    TRY(rpc_buffer_read(&stream_of(call)->messages[slot], &whole));
    TRY(wire_unpack_bulk(whole, PB_TYPE(write_request), WRITE_DATA_FIELD, &request, &data));
    gpupool_error *error =
        write_accept(call, slot, decode_ranges(request->ranges, request->n_ranges), data);
    wire_free(request);
    return error;
}

static void clear_message(struct write_call *call, size_t slot)
{
    rpc_buffer_clear(&stream_of(call)->messages[slot]);
}

static void finish_write(struct write_call *call, gpupool_error *error, uint64_t written_bytes)
{
    PbWriteResponse response = pb_write_response();
    response.written_bytes = written_bytes;
    rpc_call_reply(call->caller.call, error, &response);
}

static void destroy_stream(struct write_call *call)
{
    free(stream_of(call));
}

void handle_write(const struct caller *caller, const void *message)
{
    static const struct write_ops ops = {.receive = receive_message,
                                         .decode = decode_message,
                                         .clear = clear_message,
                                         .finish = finish_write,
                                         .destroy = destroy_stream};
    (void)message;
    struct write_stream *stream = calloc(1, sizeof *stream);
    if (stream)
        node_write(&stream->call, caller, &ops);
    else
        caller_reply(caller, error_no_memory(), NULL);
}

/* ---- Read ---- */

static struct rpc_buffer encode_chunk(struct iovec chunk)
{
    if (!chunk.iov_base)
        return (struct rpc_buffer){0};
    return rpc_buffer_bulk(NULL, READ_DATA_FIELD, chunk.iov_base, chunk.iov_len);
}

static void send_chunk(void *call, struct iovec chunk, sent_callback *on_sent, void *state)
{
    rpc_call_send(call, encode_chunk(chunk), on_sent, state);
}

static void finish_read(void *call, gpupool_error *error, struct iovec last_chunk)
{
    rpc_call_finish(call, error, encode_chunk(last_chunk));
}

void handle_read(const struct caller *caller, const void *message)
{
    static const struct read_ops ops = {.send = send_chunk, .finish = finish_read};
    const PbReadRequest *request = message;
    node_read(caller, decode_ranges(request->ranges, request->n_ranges), &ops);
}

/* ---- WatchMemoryStats ---- */

static void send_stats(void *call, const struct device_stats *stats, sent_callback *on_sent,
                       void *state)
{
    struct stats_view view;
    view_stats(&view, stats);
    PbWatchMemoryStatsResponse response = pb_watch_memory_stats_response();
    response.stats = &view.message;
    rpc_call_send(call, rpc_buffer_pack(&response), on_sent, state);
}

void handle_watch_memory_stats(const struct caller *caller, const void *message)
{
    const PbWatchMemoryStatsRequest *request = message;
    node_watch_memory_stats(caller, request->device, PB_NANOSECONDS(request->min_interval),
                            send_stats);
}
