/* The handlers of MemoryService that move bytes. Those never pass through protobuf-c. */
#include <stdlib.h>

#include "server/grpc/decode.h"
#include "server/grpc/handlers.h"
#include "server/node/copies.h"
#include "server/node/reads.h"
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

void handle_write(struct rpc_call *call, const void *message)
{
    static const struct write_ops ops = {.receive = receive_message,
                                         .decode = decode_message,
                                         .clear = clear_message,
                                         .finish = finish_write,
                                         .destroy = destroy_stream};
    struct caller caller = caller_of(call, message);
    struct write_stream *stream = calloc(1, sizeof *stream);
    if (stream)
        node_write(&stream->call, &caller, &ops);
    else
        rpc_call_reply(call, error_no_memory(), NULL);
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

void handle_read(struct rpc_call *call, const void *message)
{
    static const struct read_ops ops = {.send = send_chunk, .finish = finish_read};
    const PbReadRequest *request = message;
    struct caller caller = caller_of(call, request);
    node_read(&caller, decode_ranges(request->ranges, request->n_ranges), &ops);
}

/* ---- Fill and Copy ---- */

void handle_fill(struct rpc_call *call, const void *message)
{
    const PbFillRequest *request = message;
    struct caller caller = caller_of(call, request);
    node_fill(&caller, decode_ranges(&request->range, 1), request->value);
}

void handle_copy(struct rpc_call *call, const void *message)
{
    const PbCopyRequest *request = message;
    struct caller caller = caller_of(call, request);
    node_copy(&caller, decode_ranges(&request->target, 1), decode_ranges(&request->source, 1));
}
