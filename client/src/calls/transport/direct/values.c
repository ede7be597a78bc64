#include "client/src/calls/transport/direct/values.h"

#include <stdlib.h>

#include "client/src/calls/transport/direct/exchange.h"

static struct frame call_frame(enum direct_call code, uint16_t flags, const void *request)
{
    return (struct frame){.code = (uint8_t)code,
                          .flags = flags,
                          .size = (uint32_t)protobuf_c_message_get_packed_size(request)};
}

/* The buffers of the next bytes, up to *size of them, which it lowers by as many as it takes. */
static size_t take_parts(struct value_cursor *cursor, size_t *size,
                         struct iovec out[LINK_MAX_PARTS])
{
    size_t count = 0;
    while (*size > 0 && cursor->left_bytes > 0 && count < LINK_MAX_PARTS) {
        out[count] = value_cursor_take(cursor, *size);
        *size -= out[count++].iov_len;
    }
    return count;
}

/* ---- Put ---- */

static bool send_data(struct exchange *exchange, struct value_cursor *cursor, size_t size,
                      bool is_last)
{
    struct frame frame = {
        .kind = FRAME_DATA, .flags = is_last ? FRAME_IS_LAST : 0, .size = (uint32_t)size};
    bool is_sent = direct_send(exchange->connection, &frame, sizeof frame, is_last && size == 0);
    while (size > 0 && is_sent) {
        struct iovec parts[LINK_MAX_PARTS];
        size_t count = take_parts(cursor, &size, parts);
        is_sent = direct_send_parts(exchange->connection, parts, count, is_last && size == 0);
    }
    return is_sent;
}

/* It stops early if the server has answered already. A failure ends the exchange. */
static gpupool_error *send_values(struct exchange *exchange, const struct key_call *call)
{
    struct value_cursor cursor = value_cursor_start(call);
    bool is_answered = false;
    while (cursor.left_bytes > PIECE_BYTES && !is_answered) {
        if (!send_data(exchange, &cursor, PIECE_BYTES, false))
            return exchange_fail(exchange);
        gpupool_error *error = check_batch_cancelled(call->is_cancelled);
        if (error)
            return exchange_abandon(exchange, error);
        is_answered = exchange_has_answer(exchange);
    }
    if (!send_data(exchange, &cursor, is_answered ? 0 : cursor.left_bytes, true) ||
        !direct_flush(exchange->connection))
        return exchange_fail(exchange);
    return NULL;
}

static gpupool_error *run_put(struct exchange *exchange, const struct key_call *call)
{
    PbPutValuesRequest request = key_call_put_request(call);
    struct frame frame = call_frame(DIRECT_put_values, FRAME_WANTS_PROGRESS, &request);
    TRY(exchange_send_request(exchange, frame, &request, false));
    TRY(send_values(exchange, call));
    if (!exchange_await_answer(exchange))
        return exchange_fail(exchange);
    PbPutValuesResponse *reply = NULL;
    TRY(exchange_finish(exchange, wire_unpack_flat, PB_TYPE(put_values_response), &reply));
    gpupool_error *error = key_call_take_flags(call, reply->stored, reply->n_stored);
    wire_free(reply);
    return error;
}

/* ---- Get ---- */

/* The exchange's frame counts down the bytes that are left of it. */
static bool has_data(const struct exchange *exchange)
{
    return exchange->frame.kind == FRAME_DATA && exchange->frame.size > 0;
}

/* For a frame other than the DATA that was due. It ends the exchange. */
static gpupool_error *end_early(struct exchange *exchange, const struct key_call *call)
{
    TRY(exchange_finish(exchange, NULL, NULL, NULL));
    return bad_reply(call->server, "ended early");
}

/* Goes on to a DATA frame that has bytes left. A failure ends the exchange, here and below. */
static gpupool_error *await_data(struct exchange *exchange, const struct key_call *call)
{
    if (has_data(exchange))
        return NULL;
    gpupool_error *error = check_batch_cancelled(call->is_cancelled);
    if (error)
        return exchange_abandon(exchange, error);
    if (!exchange_receive_frame(exchange))
        return exchange_fail(exchange);
    return has_data(exchange) ? NULL : end_early(exchange, call);
}

static gpupool_error *receive_data(struct exchange *exchange, const struct key_call *call,
                                   struct iovec target)
{
    for (size_t done = 0; done < target.iov_len;) {
        TRY(await_data(exchange, call));
        size_t size = min_u64(target.iov_len - done, exchange->frame.size);
        if (!direct_receive(exchange->connection, (char *)target.iov_base + done, size))
            return exchange_fail(exchange);
        exchange->frame.size -= (uint32_t)size;
        done += size;
    }
    return NULL;
}

static gpupool_error *receive_values(struct exchange *exchange, const struct key_call *call)
{
    for (struct value_cursor cursor = value_cursor_start(call); cursor.left_bytes > 0;) {
        TRY(await_data(exchange, call));
        struct iovec parts[LINK_MAX_PARTS];
        size_t left_in_frame = exchange->frame.size;
        size_t count = take_parts(&cursor, &left_in_frame, parts);
        if (!direct_receive_parts(exchange->connection, parts, count))
            return exchange_fail(exchange);
        exchange->frame.size = (uint32_t)left_in_frame;
    }
    return NULL;
}

static gpupool_error *receive_sizes(struct exchange *exchange, const struct key_call *call)
{
    uint32_t *sizes = malloc(call->count * sizeof *sizes);
    if (!sizes)
        return exchange_abandon(exchange, error_no_memory());
    gpupool_error *error =
        receive_data(exchange, call, (struct iovec){sizes, call->count * sizeof *sizes});
    if (!error) {
        error = key_call_take_sizes(call, sizes, call->count);
        if (error)
            error = exchange_abandon(exchange, error);
    }
    free(sizes);
    return error;
}

static gpupool_error *run_get(struct exchange *exchange, const struct key_call *call)
{
    PbGetValuesRequest request = key_call_get_request(call);
    TRY(exchange_send_request(exchange, call_frame(DIRECT_get_values, 0, &request), &request,
                              true));
    if (!direct_flush(exchange->connection))
        return exchange_fail(exchange);
    TRY(receive_sizes(exchange, call));
    TRY(receive_values(exchange, call));
    if (has_data(exchange))
        return exchange_abandon(exchange,
                                bad_reply(call->server, "has more bytes than its values"));
    if (!exchange_receive_frame(exchange))
        return exchange_fail(exchange);
    PbGetValuesResponse *reply = NULL;
    TRY(exchange_finish(exchange, wire_unpack_flat, PB_TYPE(get_values_response), &reply));
    gpupool_error *error = key_call_take_broken(call, reply);
    wire_free(reply);
    return error;
}

bool direct_move_values(struct direct_pool *pool, const struct key_call *call,
                        struct rpc_attempt *attempt, gpupool_error **out_error)
{
    bool is_put = call->verb == GPUPOOL_CACHE_PUT;
    struct exchange exchange;
    if (!exchange_begin(&exchange, pool, is_put ? DIRECT_put_values : DIRECT_get_values,
                        call->server->client->timeout, 0, attempt))
        return false;
    *out_error = is_put ? run_put(&exchange, call) : run_get(&exchange, call);
    return true;
}
