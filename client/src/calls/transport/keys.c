#include "client/src/calls/transport/keys.h"

#include <stdlib.h>

#include "client/src/calls/transport/direct/values.h"

/* ---- Contains and delete ---- */

/* Defines the function for an RPC that takes keys and gives a flag for each. */
#define DEFINE_UNARY(Rpc, rpc, flags) \
    static gpupool_error *run_##rpc(const struct key_call *call, struct rpc_attempt *attempt) \
    { \
        Pb##Rpc##Request request = pb_##rpc##_request(); \
        request.name_space = (char *)call->name_space; \
        request.keys = call->keys; \
        request.n_keys = call->count; \
        uint64_t timeout = call->server->client->timeout; \
        Pb##Rpc##Response *reply = NULL; \
        TRY(channel_call_once(call->server, CHANNEL_CONTROL, &UNARY(rpc, &request, timeout), \
                              monotonic_ns() + timeout, attempt, &reply)); \
        gpupool_error *error = key_call_take_flags(call, reply->flags, reply->n_##flags); \
        wire_free(reply); \
        return error; \
    }

DEFINE_UNARY(FindKeys, find_keys, present)
DEFINE_UNARY(DeleteKeys, delete_keys, deleted)

/* ---- A put through gRPC ---- */

static gpupool_error *pack_chunk(struct value_cursor *cursor, const PbPutValuesRequest *header,
                                 struct rpc_buffer *out)
{
    TRY(check_batch_cancelled(cursor->call->is_cancelled));
    size_t size = min_u64(cursor->left_bytes, PIECE_BYTES);
    char *chunk = malloc(size);
    if (!chunk)
        return error_no_memory();
    for (size_t done = 0; done < size;) {
        struct iovec piece = value_cursor_take(cursor, size - done);
        memcpy(chunk + done, piece.iov_base, piece.iov_len);
        done += piece.iov_len;
    }
    *out = rpc_buffer_bulk(header, PUT_DATA_FIELD, chunk, size);
    return NULL;
}

/* It also stops if the stream ends, and closing the stream then tells why. */
static gpupool_error *send_chunks(const struct key_call *call, struct rpc_stream *stream)
{
    PbPutValuesRequest request = key_call_put_request(call);
    const PbPutValuesRequest *header = &request;
    for (struct value_cursor cursor = value_cursor_start(call); cursor.left_bytes; header = NULL) {
        struct rpc_buffer message = {0};
        TRY(pack_chunk(&cursor, header, &message));
        if (!rpc_stream_send(stream, message))
            break;
    }
    return NULL;
}

static gpupool_error *run_put(const struct key_call *call, struct rpc_attempt *attempt)
{
    struct rpc_stream *stream;
    TRY(channel_open_stream(call->server, CHANNEL_BULK, path_put_values, NULL, attempt, &stream));
    gpupool_error *error = send_chunks(call, stream);
    if (error) {
        rpc_stream_cancel(stream);
        return error;
    }
    PbPutValuesResponse *reply = NULL;
    TRY(rpc_stream_close(stream, PB_TYPE(put_values_response), &reply));
    error = key_call_take_flags(call, reply->stored, reply->n_stored);
    wire_free(reply);
    return error;
}

/* ---- A get through gRPC ---- */

/* The cursor has no call until the first message has come. */
static gpupool_error *take_chunk(const struct key_call *call, struct value_cursor *cursor,
                                 const PbGetValuesResponse *rest, struct iov_reader chunk)
{
    if (!cursor->call) {
        TRY(key_call_take_sizes(call, rest->sizes, rest->n_sizes));
        *cursor = value_cursor_start(call);
    }
    if (chunk.left_bytes > cursor->left_bytes)
        return bad_reply(call->server, "has more bytes than its values");
    while (chunk.left_bytes) {
        struct iovec piece = value_cursor_take(cursor, chunk.left_bytes);
        iov_reader_read(&chunk, piece.iov_base, piece.iov_len);
    }
    if (rest->n_broken && cursor->left_bytes)
        return bad_reply(call->server, "ended early");
    return key_call_take_broken(call, rest);
}

static gpupool_error *unpack_chunk(const struct key_call *call, struct value_cursor *cursor,
                                   struct rpc_buffer *message)
{
    struct iov_reader bytes, chunk;
    PbGetValuesResponse *rest = NULL;
    TRY(check_batch_cancelled(call->is_cancelled));
    TRY(rpc_buffer_read(message, &bytes));
    gpupool_error *error =
        wire_unpack_bulk(bytes, PB_TYPE(get_values_response), GET_DATA_FIELD, &rest, &chunk);
    if (error)
        return error_with_status(error, STATUS_PROTOCOL_ERROR);
    error = take_chunk(call, cursor, rest, chunk);
    wire_free(rest);
    return error;
}

static gpupool_error *run_get(const struct key_call *call, struct rpc_attempt *attempt)
{
    PbGetValuesRequest request = key_call_get_request(call);
    struct rpc_stream *stream;
    TRY(channel_open_stream(call->server, CHANNEL_BULK, path_get_values, &request, attempt,
                            &stream));
    struct value_cursor cursor = {0};
    struct rpc_buffer message;
    while (rpc_stream_receive(stream, &message)) {
        gpupool_error *error = unpack_chunk(call, &cursor, &message);
        rpc_buffer_clear(&message);
        if (error) {
            rpc_stream_cancel(stream);
            return error;
        }
    }
    TRY(rpc_stream_close(stream, NULL, NULL));
    return !cursor.call || cursor.left_bytes ? bad_reply(call->server, "ended early") : NULL;
}

/* ---- Any of them ---- */

static gpupool_error *run(const struct key_call *call, struct rpc_attempt *attempt)
{
    TRY(check_batch_cancelled(call->is_cancelled));
    if (call->verb == GPUPOOL_CACHE_CONTAINS)
        return run_find_keys(call, attempt);
    if (call->verb == GPUPOOL_CACHE_DELETE)
        return run_delete_keys(call, attempt);
    gpupool_error *error;
    if (direct_move_values(channels_direct_pool(call->server), call, attempt, &error))
        return error;
    return call->verb == GPUPOOL_CACHE_PUT ? run_put(call, attempt) : run_get(call, attempt);
}

gpupool_error *keys_call_once(const struct key_call *call, struct rpc_attempt *attempt)
{
    INVARIANT(call->count > 0 && call->count <= MAX_CACHE_KEYS);
    *attempt = (struct rpc_attempt){.is_given_up = call->is_cancelled};
    gpupool_error *error = run(call, attempt);
    for (size_t i = 0; error && i < call->count; i++)
        item_forget(call->items[i]);
    return error;
}
