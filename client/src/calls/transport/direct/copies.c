#include "client/src/calls/transport/direct/copies.h"

#include "client/src/calls/transport/direct/exchange.h"

static bool send_request(struct exchange *exchange, enum direct_call call,
                         const struct bulk_copy *copy)
{
    INVARIANT(copy->count <= MAX_BATCH_ITEMS);
    struct frame frame = {.code = (uint8_t)call,
                          .flags = copy->is_part ? FRAME_IS_PART : 0,
                          .size = (uint32_t)(copy->count * sizeof(struct direct_range))};
    if (call == DIRECT_write)
        frame.flags |= FRAME_WANTS_PROGRESS;
    bool is_sent = exchange_send_call(exchange, frame);
    for (size_t i = 0; i < copy->count && is_sent; i++) {
        const struct remote_range *range = &copy->ranges[i];
        struct direct_range encoded = {range->lease_id, range->allocation_id, range->offset,
                                       range->size_bytes};
        is_sent = direct_send(exchange->connection, &encoded, sizeof encoded,
                              call == DIRECT_read && i + 1 == copy->count);
    }
    return is_sent;
}

/* ---- Write ---- */

static bool send_data(struct exchange *exchange, struct range_cursor *cursor, size_t size,
                      bool is_last)
{
    struct frame frame = {
        .kind = FRAME_DATA, .flags = is_last ? FRAME_IS_LAST : 0, .size = (uint32_t)size};
    bool is_sent = direct_send(exchange->connection, &frame, sizeof frame, is_last && size == 0);
    while (size > 0 && is_sent) {
        struct remote_range piece = range_cursor_take(cursor, size);
        size -= piece.size_bytes;
        is_sent =
            direct_send(exchange->connection, piece.host, piece.size_bytes, is_last && size == 0);
    }
    return is_sent;
}

/* It stops early if the copy is cancelled, or if the server has refused it already. */
static bool send_all_data(struct exchange *exchange, const struct bulk_copy *copy,
                          struct range_cursor cursor)
{
    while (cursor.left_bytes > PIECE_BYTES) {
        if (!send_data(exchange, &cursor, PIECE_BYTES, false))
            return false;
        if (bulk_is_cancelled(copy) || exchange_has_answer(exchange))
            return send_data(exchange, &cursor, 0, true);
    }
    return send_data(exchange, &cursor, cursor.left_bytes, true);
}

/* Even when it stops early it waits for the server's answer, so that no byte lands afterwards. */
static gpupool_error *run_write(struct exchange *exchange, const struct bulk_copy *copy)
{
    struct range_cursor start = range_cursor_start(copy->ranges, copy->count);
    if (!send_request(exchange, DIRECT_write, copy) || !send_all_data(exchange, copy, start) ||
        !direct_flush(exchange->connection) || !exchange_await_answer(exchange))
        return exchange_fail(exchange);
    PbWriteResponse *reply = NULL;
    TRY(exchange_finish(exchange, wire_unpack_flat, PB_TYPE(write_response), &reply));
    return bulk_check_written(copy, start.left_bytes, reply);
}

/* ---- Read ---- */

static bool receive_data(struct exchange *exchange, struct range_cursor *cursor)
{
    for (size_t size = exchange->frame.size; size > 0;) {
        struct remote_range piece = range_cursor_take(cursor, size);
        size -= piece.size_bytes;
        if (!direct_receive(exchange->connection, piece.host, piece.size_bytes))
            return false;
    }
    return true;
}

static gpupool_error *run_read(struct exchange *exchange, const struct bulk_copy *copy)
{
    struct server *server = copy->ranges->server;
    struct range_cursor cursor = range_cursor_start(copy->ranges, copy->count);
    if (!send_request(exchange, DIRECT_read, copy) || !direct_flush(exchange->connection))
        return exchange_fail(exchange);
    for (;;) {
        if (!exchange_receive_frame(exchange))
            return exchange_fail(exchange);
        if (exchange->frame.kind != FRAME_DATA)
            break;
        if (bulk_is_cancelled(copy))
            return exchange_abandon(exchange, bulk_check_cancelled(copy));
        if (exchange->frame.size == 0 || exchange->frame.size > cursor.left_bytes)
            return exchange_abandon(exchange,
                                    bad_reply(server, "has other bytes than were asked for"));
        if (!receive_data(exchange, &cursor))
            return exchange_fail(exchange);
    }
    TRY(exchange_finish(exchange, NULL, NULL, NULL));
    return cursor.left_bytes ? bad_reply(server, "ended early") : NULL;
}

bool direct_copy(struct direct_pool *pool, const struct bulk_copy *copy,
                 struct rpc_attempt *attempt, gpupool_error **out_error)
{
    bool is_write = copy->direction == TO_DEVICE;
    struct exchange exchange;
    if (!exchange_begin(&exchange, pool, is_write ? DIRECT_write : DIRECT_read,
                        copy->ranges->server->client->timeout, 0, attempt))
        return false;
    *out_error = is_write ? run_write(&exchange, copy) : run_read(&exchange, copy);
    return true;
}
