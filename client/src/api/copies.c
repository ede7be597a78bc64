/* Writes, reads, fills and copies that return when they are done. */
#include "client/src/api/enter.h"
#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"
#include "client/src/memory/between_servers.h"
#include "client/src/memory/blocks.h"
#include "client/src/memory/stream.h"

/* A fill or a copy within a server makes a call for each piece, so that the deadline measures
 * progress. */
#define PIECE_BYTES_WITHIN_SERVER (64 * MIB)

gpupool_error *gpupool_write(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, source || size == 0);
    struct remote_range range;
    if (size == 0)
        return NULL;
    TRY(blocks_find_range(client, target, size, source, &range));
    return stream_ranges(TO_DEVICE, &range, 1, NULL);
}

gpupool_error *gpupool_read(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, target || size == 0);
    struct remote_range range;
    if (size == 0)
        return NULL;
    TRY(blocks_find_range(client, source, size, target, &range));
    return stream_ranges(TO_HOST, &range, 1, NULL);
}

static PbRange next_piece_within_server(struct range_cursor *cursor)
{
    struct remote_range piece = range_cursor_take(cursor, PIECE_BYTES_WITHIN_SERVER);
    return remote_range_encode(&piece);
}

gpupool_error *gpupool_fill(gpupool_client *client, void *target, uint8_t value, size_t size)
{
    ENTER(client, true);
    struct remote_range whole;
    if (size == 0)
        return NULL;
    TRY(blocks_find_range(client, target, size, NULL, &whole));
    struct range_cursor cursor = range_cursor_start(&whole, 1);
    while (cursor.left_bytes) {
        PbRange range = next_piece_within_server(&cursor);
        PbFillRequest request = pb_fill_request();
        request.range = &range;
        request.value = value;
        TRY(explain_lost_lease(whole.server, &whole.lease_id, 1,
                               CALL(whole.server, fill, &request, NULL)));
    }
    return NULL;
}

static gpupool_error *copy_within_server(struct remote_range target, struct remote_range source)
{
    uint64_t lease_ids[] = {target.lease_id, source.lease_id};
    struct range_cursor writing = range_cursor_start(&target, 1);
    struct range_cursor reading = range_cursor_start(&source, 1);
    while (writing.left_bytes) {
        PbRange to = next_piece_within_server(&writing);
        PbRange from = next_piece_within_server(&reading);
        PbCopyRequest request = pb_copy_request();
        request.target = &to;
        request.source = &from;
        TRY(explain_lost_lease(target.server, lease_ids, 2,
                               CALL(target.server, copy, &request, NULL)));
    }
    return NULL;
}

gpupool_error *gpupool_copy(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, true);
    struct remote_range to, from;
    if (size == 0)
        return NULL;
    TRY(blocks_find_range(client, target, size, NULL, &to));
    TRY(blocks_find_range(client, source, size, NULL, &from));
    /* The server sees only pieces, which need not overlap where the whole does. Two leases have
     * pointers of their own to one allocation. */
    if (to.server == from.server && to.allocation_id == from.allocation_id &&
        to.offset < from.offset + size && from.offset < to.offset + size)
        return error_new(STATUS_INVALID_ARGUMENT, "the source and the target overlap");
    if (to.server == from.server)
        return copy_within_server(to, from);
    return copy_between_servers(to, from);
}
