/* Writes, reads, fills and copies. */
#include <stdlib.h>

#include "client/src/mapping.h"

/* A fill or a copy within a server is cut into calls, so that the deadline measures progress. */
#define CALL_BYTES (64 * MIB)
/* What a copy between servers holds in this process at a time. */
#define RELAY_BYTES (16 * MIB)

/* A range of device memory. It holds no reference, so a free by another thread just fails it. */
struct place {
    struct server *server;
    PbRange range;
};

static gpupool_error *place_in(const struct block *block, const void *pointer, size_t size,
                               struct place *out)
{
    uint64_t offset = (uintptr_t)pointer - block->addresses->start;
    if (block->lease->loss)
        return error_copy(block->lease->loss);
    if (!range_fits(offset, size, block->size_bytes))
        return error_new(STATUS_OUT_OF_RANGE,
                         "%zu bytes at offset %" PRIu64
                         " do not fit in the allocation at %p, which "
                         "has %" PRIu64 " bytes",
                         size, offset, block_pointer(block), block->size_bytes);
    *out = (struct place){block->lease->server, pb_range()};
    out->range.lease_id = block->lease->id;
    out->range.allocation_id = block->allocation_id;
    out->range.offset = offset;
    out->range.size_bytes = size;
    return NULL;
}

static bool is_device_pointer(const gpupool_client *client, const void *address)
{
    const struct block *block = pointers_find(&client->pointers, address);
    return block && block->mapping ? !block->mapping->host_addresses
                                   : pointers_cover(&client->pointers, address);
}

/* `host` is the other side of the copy, if that is in this process. */
static gpupool_error *locate(gpupool_client *client, const void *pointer, size_t size,
                             const void *host, struct place *out)
{
    struct block *block = NULL;
    client_lock(client);
    gpupool_error *error = pointers_require(&client->pointers, pointer, &block);
    if (!error)
        error = place_in(block, pointer, size, out);
    if (!error && host && is_device_pointer(client, host))
        error = error_new(STATUS_INVALID_ARGUMENT,
                          "%p is a device pointer, where host memory is needed", host);
    client_unlock(client);
    return error;
}

/* The part of a place from `offset` on, at most `most` bytes long. */
static struct place part_of(struct place place, uint64_t offset, uint64_t most)
{
    place.range.offset += offset;
    place.range.size_bytes = min_u64(place.range.size_bytes - offset, most);
    return place;
}

static gpupool_error *send_pieces(struct rpc_stream *stream, const struct place *target,
                                  char *source)
{
    for (uint64_t done = 0; done < target->range.size_bytes; done += PIECE_BYTES) {
        struct place piece = part_of(*target, done, PIECE_BYTES);
        size_t size = piece.range.size_bytes;
        void *payload = malloc(size);
        if (!payload) {
            rpc_stream_cancel(stream);
            return error_no_memory();
        }
        PbWriteRequest header = pb_write_request();
        header.n_ranges = 1;
        header.ranges = (PbRange *[]){&piece.range};
        memcpy(payload, source + done, size);
        if (!rpc_stream_send(stream, rpc_buffer_bulk(&header, WRITE_DATA_FIELD, payload, size)))
            break;
    }
    PbWriteResponse *reply = NULL;
    TRY(rpc_stream_close(stream, PB_TYPE(write_response), &reply));
    bool is_whole = reply->written_bytes == target->range.size_bytes;
    wire_free(reply);
    return is_whole ? NULL : bad_reply(target->server, "counts the wrong number of written bytes");
}

static gpupool_error *take_piece(const struct place *source, struct rpc_buffer *message,
                                 char *target, uint64_t *done)
{
    struct parts bytes, payload;
    PbReadResponse *rest = NULL;
    TRY(rpc_buffer_read(message, &bytes));
    TRY(wire_unpack_bulk(bytes, PB_TYPE(read_response), READ_DATA_FIELD, &rest, &payload));
    wire_free(rest);
    size_t size = payload.left_bytes;
    if (!range_fits(*done, size, source->range.size_bytes))
        return bad_reply(source->server, "has more bytes than were asked for");
    parts_read(&payload, target + *done, size);
    *done += size;
    return NULL;
}

static gpupool_error *receive_pieces(struct rpc_stream *stream, const struct place *source,
                                     char *target)
{
    uint64_t done = 0;
    for (struct rpc_buffer message; rpc_stream_receive(stream, &message);) {
        gpupool_error *error = take_piece(source, &message, target, &done);
        rpc_buffer_clear(&message);
        if (error) {
            rpc_stream_cancel(stream);
            return error;
        }
    }
    TRY(rpc_stream_close(stream, NULL, NULL));
    return done == source->range.size_bytes ? NULL : bad_reply(source->server, "ended early");
}

enum direction { TO_DEVICE, TO_HOST };

static gpupool_error *move(enum direction direction, struct place place, void *host)
{
    struct server *server = place.server;
    PbReadRequest request = pb_read_request();
    request.n_ranges = 1;
    request.ranges = (PbRange *[]){&place.range};
    for (bool may_retry = true;; may_retry = false) {
        struct rpc_stream *stream;
        TRY(rpc_stream_open(server->bulk, direction == TO_HOST ? path_read : path_write,
                            direction == TO_HOST ? &request : NULL, server->client->timeout,
                            &stream));
        may_retry &= rpc_stream_is_reused(stream);
        gpupool_error *error =
            (direction == TO_HOST ? receive_pieces : send_pieces)(stream, &place, host);
        if (!may_retry || !error_is(error, STATUS_UNAVAILABLE))
            return keeper_explain(server, &place.range.lease_id, 1, error);
        error_free(error);
    }
}

gpupool_error *gpupool_write(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, source || size == 0);
    struct place place;
    if (size == 0)
        return NULL;
    TRY(locate(client, target, size, source, &place));
    return move(TO_DEVICE, place, (void *)source);
}

gpupool_error *gpupool_read(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, target || size == 0);
    struct place place;
    if (size == 0)
        return NULL;
    TRY(locate(client, source, size, target, &place));
    return move(TO_HOST, place, target);
}

gpupool_error *gpupool_fill(gpupool_client *client, void *target, uint8_t value, size_t size)
{
    ENTER(client, true);
    struct place whole;
    if (size == 0)
        return NULL;
    TRY(locate(client, target, size, NULL, &whole));
    for (uint64_t done = 0; done < size; done += CALL_BYTES) {
        struct place part = part_of(whole, done, CALL_BYTES);
        PbFillRequest request = pb_fill_request();
        request.range = &part.range;
        request.value = value;
        TRY(keeper_explain(part.server, &part.range.lease_id, 1,
                           CALL(part.server, fill, &request, NULL)));
    }
    return NULL;
}

static gpupool_error *copy_within_server(struct place target, struct place source)
{
    uint64_t lease_ids[] = {target.range.lease_id, source.range.lease_id};
    for (uint64_t done = 0; done < target.range.size_bytes; done += CALL_BYTES) {
        struct place to = part_of(target, done, CALL_BYTES),
                     from = part_of(source, done, CALL_BYTES);
        PbCopyRequest request = pb_copy_request();
        request.target = &to.range;
        request.source = &from.range;
        TRY(keeper_explain(to.server, lease_ids, 2, CALL(to.server, copy, &request, NULL)));
    }
    return NULL;
}

static gpupool_error *copy_between_servers(struct place target, struct place source)
{
    void *relay = malloc(min_u64(target.range.size_bytes, RELAY_BYTES));
    gpupool_error *error = relay ? NULL : error_no_memory();
    for (uint64_t done = 0; done < target.range.size_bytes && !error; done += RELAY_BYTES)
        if (!(error = move(TO_HOST, part_of(source, done, RELAY_BYTES), relay)))
            error = move(TO_DEVICE, part_of(target, done, RELAY_BYTES), relay);
    free(relay);
    return error;
}

gpupool_error *gpupool_copy(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, true);
    struct place to, from;
    if (size == 0)
        return NULL;
    TRY(locate(client, target, size, NULL, &to));
    TRY(locate(client, source, size, NULL, &from));
    /* The server sees only parts, which need not overlap where the whole does. */
    if ((uintptr_t)target < (uintptr_t)source + size &&
        (uintptr_t)source < (uintptr_t)target + size)
        return error_new(STATUS_INVALID_ARGUMENT, "the source and the target overlap");
    return to.server == from.server ? copy_within_server(to, from) : copy_between_servers(to, from);
}
