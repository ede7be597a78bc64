/* The handlers of PutValues and GetValues. Each has one thing under way at a time, a message or a
 * chunk, so neither needs a lock. */
#include <stdlib.h>

#include "common/rpc/server.h"
#include "server/handlers/cache_service.h"
#include "server/handlers/handlers.h"

struct value_call {
    struct caller caller;
    struct value_stream stream;
    bool is_open;
    struct chunk chunk;

    /* A put's. */
    PbPutValuesRequest *request; /* The first, which has the keys. */
    struct rpc_buffer message;

    struct iovec bytes; /* A get's: the chunk that is being gathered. */
};

/* NULL if there is no memory, and then the call has been ended. */
static struct value_call *value_call_new(const struct caller *caller)
{
    struct value_call *call = calloc(1, sizeof *call);
    if (call)
        call->caller = *caller;
    else
        caller_finish(caller, error_no_memory(), NULL);
    return call;
}

static struct value_call *call_of(struct transfer *transfer)
{
    return CONTAINER_OF(transfer, struct value_call, chunk.transfer);
}

static void finish(struct value_call *call, gpupool_error *error)
{
    if (call->is_open)
        value_stream_finish(&call->stream, error);
    else
        caller_finish(&call->caller, error, NULL);
    rpc_buffer_clear(&call->message);
    wire_free(call->request);
    free(call->bytes.iov_base);
    free(call);
}

/* ---- PutValues ---- */

static gpupool_error *take_request(struct value_call *call, PbPutValuesRequest *request)
{
    if (call->request) {
        bool has_keys = request->n_keys || request->n_sizes || *request->name_space;
        wire_free(request);
        return has_keys ? error_new(STATUS_INVALID_ARGUMENT, "only the first message may have keys")
                        : NULL;
    }
    call->request = request;
    struct keys_request keys = decode_put(request);
    TRY(value_stream_open(&call->stream, &call->caller, CACHE_PUT, &keys, false));
    call->is_open = true;
    return NULL;
}

static gpupool_error *decode_message(struct value_call *call)
{
    struct iov_reader whole;
    PbPutValuesRequest *request = NULL;
    TRY(rpc_buffer_read(&call->message, &whole));
    TRY(wire_unpack_bulk(whole, PB_TYPE(put_values_request), PUT_DATA_FIELD, &request,
                         &call->chunk.source));
    TRY(take_request(call, request));
    if (call->chunk.source.left_bytes > value_stream_left_bytes(&call->stream))
        return error_new(STATUS_INVALID_ARGUMENT, "there is more data than the sizes add up to");
    return NULL;
}

static void on_message(void *state, struct rpc_buffer message);

static void on_stored(struct transfer *transfer, gpupool_error *error)
{
    struct value_call *call = call_of(transfer);
    rpc_buffer_clear(&call->message);
    if (error)
        finish(call, error);
    else
        rpc_call_receive(call->caller.call, on_message, call);
}

static void on_message(void *state, struct rpc_buffer message)
{
    struct value_call *call = state;
    call->message = message;
    if (!message.bytes) {
        finish(call, caller_check_cancelled(&call->caller));
        return;
    }
    gpupool_error *error = decode_message(call);
    if (error || call->chunk.source.left_bytes == 0)
        on_stored(&call->chunk.transfer, error);
    else
        value_stream_start_chunk(&call->stream, &call->chunk, call->chunk.source.left_bytes,
                                 on_stored);
}

void handle_put_values(const struct caller *caller, const void *message)
{
    (void)message;
    struct value_call *call = value_call_new(caller);
    if (call)
        rpc_call_receive(caller->call, on_message, call);
}

/* ---- GetValues ---- */

static void on_sent(void *state, bool is_sent);

static void on_gathered(struct transfer *transfer, gpupool_error *error)
{
    struct value_call *call = call_of(transfer);
    if (error) {
        finish(call, error);
        return;
    }
    struct iovec bytes = call->bytes;
    call->bytes = (struct iovec){0};
    rpc_call_send(call->caller.call,
                  rpc_buffer_bulk(NULL, GET_DATA_FIELD, bytes.iov_base, bytes.iov_len), on_sent,
                  call);
}

static void on_sent(void *state, bool is_sent)
{
    struct value_call *call = state;
    size_t size = min_u64(value_stream_left_bytes(&call->stream), PIECE_BYTES);
    if (!is_sent || size == 0) {
        finish(call, is_sent ? NULL : error_new(STATUS_CANCELLED, "the reader has gone"));
        return;
    }
    call->bytes = (struct iovec){malloc(size), size};
    call->chunk.target = call->bytes.iov_base;
    if (call->chunk.target)
        value_stream_start_chunk(&call->stream, &call->chunk, size, on_gathered);
    else
        finish(call, error_no_memory());
}

void handle_get_values(const struct caller *caller, const void *message)
{
    struct value_call *call = value_call_new(caller);
    if (!call)
        return;
    struct keys_request keys = decode_get(message);
    gpupool_error *error = value_stream_open(&call->stream, &call->caller, CACHE_GET, &keys, false);
    if (error) {
        finish(call, error);
        return;
    }
    call->is_open = true;
    PbGetValuesResponse first = pb_get_values_response();
    first.sizes = call->stream.sizes;
    first.n_sizes = keys.key_count;
    rpc_call_send(caller->call, rpc_buffer_pack(&first), on_sent, call);
}
