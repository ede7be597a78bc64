#include "client/src/scatter.h"

#include <stdlib.h>

#include "client/src/mapping.h"

enum { RANGES_IN_A_WRITE = 256 };

static bool is_device_pointer(const gpupool_client *client, const void *address)
{
    const struct block *block = pointers_find(&client->pointers, address);
    return block && block->mapping ? !block->mapping->host_addresses
                                   : pointers_cover(&client->pointers, address);
}

gpupool_error *place_find(gpupool_client *client, const void *pointer, size_t size,
                          const void *host, struct place *out)
{
    struct block *block = NULL;
    TRY(pointers_require(&client->pointers, pointer, &block));
    uint64_t offset = (uintptr_t)pointer - block->addresses->start;
    if (block->lease->loss)
        return error_copy(block->lease->loss);
    if (!range_fits(offset, size, block->size_bytes))
        return error_new(STATUS_OUT_OF_RANGE,
                         "%zu bytes at offset %" PRIu64
                         " do not fit in the allocation at %p, which "
                         "has %" PRIu64 " bytes",
                         size, offset, block_pointer(block), block->size_bytes);
    if (host && is_device_pointer(client, host))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "%p is a device pointer, where host memory is needed", host);
    *out = (struct place){
        block->lease->server, block->lease->id, block->allocation_id, offset, size, (char *)host};
    return NULL;
}

struct place place_part(struct place place, uint64_t offset, uint64_t most)
{
    place.offset += offset;
    place.host = place.host ? place.host + offset : NULL;
    place.size_bytes = min_u64(place.size_bytes - offset, most);
    return place;
}

PbRange place_range(const struct place *place)
{
    PbRange range = pb_range();
    range.lease_id = place->lease_id;
    range.allocation_id = place->allocation_id;
    range.offset = place->offset;
    range.size_bytes = place->size_bytes;
    return range;
}

/* How far one call has come. */
struct cursor {
    struct server *server;
    const struct place *next, *end;
    uint64_t offset; /* In `next`. */
    uint64_t left_bytes;
    const _Atomic bool *is_cancelled;
};

static struct place advance(struct cursor *cursor, uint64_t most)
{
    struct place part = place_part(*cursor->next, cursor->offset, most);
    cursor->offset += part.size_bytes;
    cursor->left_bytes -= part.size_bytes;
    if (cursor->offset == cursor->next->size_bytes) {
        cursor->next++;
        cursor->offset = 0;
    }
    return part;
}

static gpupool_error *check_wanted(const struct cursor *cursor)
{
    return cursor->is_cancelled && *cursor->is_cancelled
               ? error_new(STATUS_CANCELLED, "the transfer was cancelled")
               : NULL;
}

static gpupool_error *gather_message(struct cursor *cursor, struct rpc_buffer *out)
{
    PbRange ranges[RANGES_IN_A_WRITE], *list[RANGES_IN_A_WRITE];
    PbWriteRequest header = pb_write_request();
    size_t room = min_u64(cursor->left_bytes, PIECE_BYTES), size = 0;
    char *payload = malloc(room);
    if (!payload)
        return error_no_memory();
    for (header.ranges = list; size < room && header.n_ranges < RANGES_IN_A_WRITE;
         header.n_ranges++) {
        struct place part = advance(cursor, room - size);
        memcpy(payload + size, part.host, part.size_bytes);
        size += part.size_bytes;
        *(list[header.n_ranges] = &ranges[header.n_ranges]) = place_range(&part);
    }
    *out = rpc_buffer_bulk(&header, WRITE_DATA_FIELD, payload, size);
    return NULL;
}

/* Even when it stops early it waits for the server's answer, so that no byte lands afterwards. */
static gpupool_error *send_all(struct rpc_stream *stream, struct cursor cursor)
{
    uint64_t total_bytes = cursor.left_bytes;
    gpupool_error *error = NULL;
    struct rpc_buffer message;
    while (cursor.left_bytes && !(error = check_wanted(&cursor)) &&
           !(error = gather_message(&cursor, &message)) && rpc_stream_send(stream, message))
        continue;

    PbWriteResponse *reply = NULL;
    error = error_first(rpc_stream_close(stream, PB_TYPE(write_response), &reply), error);
    if (!error && reply->written_bytes != total_bytes)
        error = bad_reply(cursor.server, "counts the wrong number of written bytes");
    wire_free(reply);
    return error;
}

static gpupool_error *spread_message(struct cursor *cursor, struct rpc_buffer *message)
{
    struct parts bytes, payload;
    PbReadResponse *rest = NULL;
    TRY(check_wanted(cursor));
    TRY(rpc_buffer_read(message, &bytes));
    TRY(wire_unpack_bulk(bytes, PB_TYPE(read_response), READ_DATA_FIELD, &rest, &payload));
    wire_free(rest);
    if (payload.left_bytes > cursor->left_bytes)
        return bad_reply(cursor->server, "has more bytes than were asked for");
    while (payload.left_bytes) {
        struct place part = advance(cursor, payload.left_bytes);
        parts_read(&payload, part.host, part.size_bytes);
    }
    return NULL;
}

static gpupool_error *receive_all(struct rpc_stream *stream, struct cursor cursor)
{
    for (struct rpc_buffer message; rpc_stream_receive(stream, &message);) {
        gpupool_error *error = spread_message(&cursor, &message);
        rpc_buffer_clear(&message);
        if (error) {
            rpc_stream_cancel(stream);
            return error;
        }
    }
    TRY(rpc_stream_close(stream, NULL, NULL));
    return cursor.left_bytes ? bad_reply(cursor.server, "ended early") : NULL;
}

/* With a request it reads. A connection that had been in use and is broken gets a second try. */
static gpupool_error *run_call(struct cursor cursor, const PbReadRequest *request)
{
    struct server *server = cursor.server;
    for (const struct place *place = cursor.next; place < cursor.end; place++)
        cursor.left_bytes += place->size_bytes;
    TRY(check_wanted(&cursor));
    for (bool may_retry = true;; may_retry = false) {
        struct rpc_stream *stream;
        TRY(rpc_stream_open(server->bulk, request ? path_read : path_write, request,
                            server->client->timeout, &stream));
        may_retry &= rpc_stream_is_reused(stream);
        gpupool_error *error = (request ? receive_all : send_all)(stream, cursor);
        if (!may_retry || !error_is(error, STATUS_UNAVAILABLE))
            return error;
        error_free(error);
    }
}

static gpupool_error *read_batch(struct cursor cursor)
{
    size_t count = (size_t)(cursor.end - cursor.next);
    PbRange *ranges = malloc(count * (sizeof *ranges + sizeof(void *)));
    if (!ranges)
        return error_no_memory();
    PbReadRequest request = pb_read_request();
    request.ranges = (void *)&ranges[count];
    request.n_ranges = count;
    for (size_t i = 0; i < count; i++)
        *(request.ranges[i] = &ranges[i]) = place_range(&cursor.next[i]);
    gpupool_error *error = run_call(cursor, &request);
    free(ranges);
    return error;
}

static gpupool_error *explain(const struct place *places, size_t count, gpupool_error *error)
{
    uint64_t ids[MAX_BATCH_ITEMS] = {places->lease_id};
    size_t id_count = 1;
    for (size_t i = 1; i < count && id_count < MAX_BATCH_ITEMS; i++)
        if (places[i].lease_id != ids[id_count - 1])
            ids[id_count++] = places[i].lease_id;
    return keeper_explain(places->server, ids, id_count, error);
}

gpupool_error *scatter(enum direction direction, const struct place *places, size_t count,
                       const _Atomic bool *is_cancelled)
{
    gpupool_error *error = frees_flush(places->server);
    for (size_t done = 0, batch; done < count && !error; done += batch) {
        batch = direction == TO_DEVICE ? count : min_u64(count - done, MAX_BATCH_ITEMS);
        struct cursor cursor = {places->server, places + done, places + done + batch,
                                .is_cancelled = is_cancelled};
        error = direction == TO_DEVICE ? run_call(cursor, NULL) : read_batch(cursor);
    }
    return error ? explain(places, count, error) : NULL;
}
