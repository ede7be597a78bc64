#include "client/src/calls/transport/direct/exchange.h"

#include <stdlib.h>

/* A request or a reply of up to this size needs no malloc. */
enum { SMALL_MESSAGE_BYTES = 1024 };

bool exchange_begin(struct exchange *exchange, struct direct_pool *pool, enum direct_call call,
                    uint64_t timeout, uint64_t deadline, struct rpc_attempt *attempt)
{
    struct direct_connection *connection =
        direct_pool_take(pool, call, deadline ? deadline : monotonic_ns() + timeout);
    if (!connection)
        return false;
    connection->deadline = deadline;
    connection->patience = timeout;
    connection->is_given_up = attempt->is_given_up;
    *attempt = (struct rpc_attempt){.session_id = attempt->session_id,
                                    .epoch = attempt->epoch,
                                    .is_given_up = attempt->is_given_up};
    *exchange = (struct exchange){.pool = pool, .connection = connection, .attempt = attempt};
    return true;
}

bool exchange_send_call(struct exchange *exchange, struct frame frame)
{
    frame.kind = FRAME_CALL;
    frame.session_id = exchange->attempt->session_id;
    frame.epoch = exchange->attempt->epoch;
    exchange->attempt->may_have_arrived = true;
    return direct_send(exchange->connection, &frame, sizeof frame, false);
}

gpupool_error *exchange_send_request(struct exchange *exchange, struct frame frame,
                                     const void *request, bool is_last)
{
    uint8_t small[SMALL_MESSAGE_BYTES];
    uint8_t *packed = frame.size <= sizeof small ? small : malloc(frame.size);
    if (!packed)
        return exchange_abandon(exchange, error_no_memory());
    protobuf_c_message_pack(request, packed);
    bool is_sent = exchange_send_call(exchange, frame) &&
                   direct_send(exchange->connection, packed, frame.size, is_last);
    if (packed != small)
        free(packed);
    return is_sent ? NULL : exchange_fail(exchange);
}

bool exchange_has_answer(struct exchange *exchange)
{
    for (;; exchange->frame_bytes = 0) {
        size_t have = exchange->frame_bytes;
        exchange->frame_bytes +=
            direct_receive_now(exchange->connection, (uint8_t *)&exchange->frame + have,
                               sizeof exchange->frame - have);
        if (exchange->frame_bytes < sizeof exchange->frame)
            return false;
        if (exchange->frame.kind != FRAME_PROGRESS)
            return true;
    }
}

bool exchange_receive_frame(struct exchange *exchange)
{
    size_t have = exchange->frame_bytes;
    exchange->frame_bytes = 0;
    return direct_receive(exchange->connection, (uint8_t *)&exchange->frame + have,
                          sizeof exchange->frame - have);
}

bool exchange_await_answer(struct exchange *exchange)
{
    while (exchange_receive_frame(exchange))
        if (exchange->frame.kind != FRAME_PROGRESS)
            return true;
    return false;
}

/* ---- The end ---- */

static gpupool_error *name_server(const struct exchange *exchange, gpupool_error *error)
{
    return error ? error_wrap(error, "%s", exchange->connection->address->text) : NULL;
}

gpupool_error *exchange_abandon(struct exchange *exchange, gpupool_error *error)
{
    direct_pool_drop(exchange->pool, exchange->connection);
    return error;
}

gpupool_error *exchange_fail(struct exchange *exchange)
{
    gpupool_error *error = direct_explain_failure(exchange->connection);
    /* The daemon may close even a new connection, to make room for one of gRPC's. */
    exchange->attempt->is_worth_repeating = error_is(error, STATUS_UNAVAILABLE);
    /* Whatever has happened to this one has most likely happened to the others. */
    if (!exchange->connection->was_given_up)
        direct_pool_close_idle(exchange->pool);
    return exchange_abandon(exchange, name_server(exchange, error));
}

/* A connection serves for as long as its credentials are accepted. */
static void release_answered(struct exchange *exchange)
{
    struct rpc_attempt *attempt = exchange->attempt;
    if (attempt->answer != STATUS_UNAUTHENTICATED) {
        direct_pool_give(exchange->pool, exchange->connection);
        return;
    }
    uint64_t pem_version = exchange->connection->pem_version;
    attempt->is_worth_repeating =
        pem_version && pem_version != credentials_pem_version(exchange->pool->peer->credentials);
    direct_pool_close_idle(exchange->pool);
    direct_pool_drop(exchange->pool, exchange->connection);
}

static gpupool_error *interpret(struct exchange *exchange, const char *body, reply_decoder *decode,
                                const ProtobufCMessageDescriptor *type, void *out)
{
    const struct frame *frame = &exchange->frame;
    struct rpc_attempt *attempt = exchange->attempt;
    attempt->is_answered = true;
    attempt->answer = frame->code < STATUS_COUNT ? frame->code : STATUS_UNKNOWN;
    if (attempt->answer != STATUS_OK)
        return error_new(attempt->answer, "%.*s", (int)frame->size, body);
    attempt->reply_bytes = frame->size;
    gpupool_error *error = out ? decode(body, frame->size, type, out) : NULL;
    if (error_is(error, STATUS_INVALID_ARGUMENT))
        error->status = STATUS_PROTOCOL_ERROR;
    attempt->is_answered = !error;
    return error;
}

gpupool_error *exchange_finish(struct exchange *exchange, reply_decoder *decode,
                               const ProtobufCMessageDescriptor *type, void *out)
{
    size_t size = exchange->frame.size;
    if (exchange->frame.kind != FRAME_ANSWER || size > MAX_MESSAGE_BYTES) {
        gpupool_error *error = error_new(STATUS_PROTOCOL_ERROR, "the server sent a bad frame");
        return exchange_abandon(exchange, name_server(exchange, error));
    }
    char small[SMALL_MESSAGE_BYTES];
    char *body = size <= sizeof small ? small : malloc(size);
    if (!body)
        return exchange_abandon(exchange, error_no_memory());

    gpupool_error *error;
    if (direct_receive(exchange->connection, body, size)) {
        error = name_server(exchange, interpret(exchange, body, decode, type, out));
        release_answered(exchange);
    } else {
        error = exchange_fail(exchange);
    }
    if (body != small)
        free(body);
    return error;
}
