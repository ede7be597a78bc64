#include "client/src/calls/transport/bulk.h"

#include <stdlib.h>

#include "client/src/calls/transport/direct/copies.h"

enum { MAX_RANGES_IN_A_CHUNK = 256 };

static gpupool_error *pack_chunk(const struct bulk_copy *copy, struct range_cursor *cursor,
                                 struct rpc_buffer *out)
{
    TRY(bulk_check_cancelled(copy));
    size_t capacity = min_u64(cursor->left_bytes, PIECE_BYTES), size = 0;
    char *chunk = malloc(capacity);
    if (!chunk)
        return error_no_memory();

    PbRange ranges[MAX_RANGES_IN_A_CHUNK], *list[MAX_RANGES_IN_A_CHUNK];
    PbWriteRequest header = pb_write_request();
    header.ranges = list;
    while (size < capacity && header.n_ranges < MAX_RANGES_IN_A_CHUNK) {
        struct remote_range piece = range_cursor_take(cursor, capacity - size);
        memcpy(chunk + size, piece.host, piece.size_bytes);
        size += piece.size_bytes;
        ranges[header.n_ranges] = remote_range_encode(&piece);
        list[header.n_ranges] = &ranges[header.n_ranges];
        header.n_ranges++;
    }
    *out = rpc_buffer_bulk(&header, WRITE_DATA_FIELD, chunk, size);
    return NULL;
}

/* It also stops if the stream ends, and closing the stream then tells why. */
static gpupool_error *send_chunks(const struct bulk_copy *copy, struct range_cursor cursor,
                                  struct rpc_stream *stream)
{
    while (cursor.left_bytes) {
        struct rpc_buffer message;
        TRY(pack_chunk(copy, &cursor, &message));
        if (!rpc_stream_send(stream, message))
            break;
    }
    return NULL;
}

/* Even when it stops early it waits for the server's answer, so that no byte lands afterwards. */
static gpupool_error *run_write(const struct bulk_copy *copy, struct rpc_attempt *attempt)
{
    struct server *server = copy->ranges->server;
    struct range_cursor start = range_cursor_start(copy->ranges, copy->count);
    struct rpc_stream *stream;
    TRY(channel_open_stream(server, CHANNEL_BULK, path_write, NULL, attempt, &stream));
    gpupool_error *error = send_chunks(copy, start, stream);

    PbWriteResponse *reply = NULL;
    error = error_first(rpc_stream_close(stream, PB_TYPE(write_response), &reply), error);
    if (!error)
        return bulk_check_written(copy, start.left_bytes, reply);
    wire_free(reply);
    return error;
}

static gpupool_error *unpack_chunk(const struct bulk_copy *copy, struct range_cursor *cursor,
                                   struct rpc_buffer *message)
{
    struct iov_reader bytes, chunk;
    PbReadResponse *rest = NULL;
    TRY(bulk_check_cancelled(copy));
    TRY(rpc_buffer_read(message, &bytes));
    TRY(wire_unpack_bulk(bytes, PB_TYPE(read_response), READ_DATA_FIELD, &rest, &chunk));
    wire_free(rest);
    if (chunk.left_bytes > cursor->left_bytes)
        return bad_reply(copy->ranges->server, "has more bytes than were asked for");
    while (chunk.left_bytes) {
        struct remote_range piece = range_cursor_take(cursor, chunk.left_bytes);
        iov_reader_read(&chunk, piece.host, piece.size_bytes);
    }
    return NULL;
}

/* It ends the stream. */
static gpupool_error *receive_chunks(const struct bulk_copy *copy, struct rpc_stream *stream)
{
    struct range_cursor cursor = range_cursor_start(copy->ranges, copy->count);
    struct rpc_buffer message;
    while (rpc_stream_receive(stream, &message)) {
        gpupool_error *error = unpack_chunk(copy, &cursor, &message);
        rpc_buffer_clear(&message);
        if (error) {
            rpc_stream_cancel(stream);
            return error;
        }
    }
    TRY(rpc_stream_close(stream, NULL, NULL));
    if (cursor.left_bytes)
        return bad_reply(copy->ranges->server, "ended early");
    return NULL;
}

static gpupool_error *run_read(const struct bulk_copy *copy, struct rpc_attempt *attempt)
{
    INVARIANT(copy->count <= MAX_BATCH_ITEMS);
    PbRange *ranges = malloc(copy->count * (sizeof *ranges + sizeof(void *)));
    if (!ranges)
        return error_no_memory();
    PbReadRequest request = pb_read_request();
    request.ranges = (void *)&ranges[copy->count];
    request.n_ranges = copy->count;
    for (size_t i = 0; i < copy->count; i++) {
        ranges[i] = remote_range_encode(&copy->ranges[i]);
        request.ranges[i] = &ranges[i];
    }
    struct rpc_stream *stream;
    gpupool_error *error = channel_open_stream(copy->ranges->server, CHANNEL_BULK, path_read,
                                               &request, attempt, &stream);
    if (!error)
        error = receive_chunks(copy, stream);
    free(ranges);
    return error;
}

gpupool_error *bulk_run(const struct bulk_copy *copy, struct rpc_attempt *attempt)
{
    gpupool_error *error;
    if (direct_copy(channels_direct_pool(copy->ranges->server), copy, attempt, &error))
        return error;
    attempt->is_part = copy->is_part;
    if (copy->direction == TO_DEVICE)
        return run_write(copy, attempt);
    return run_read(copy, attempt);
}
