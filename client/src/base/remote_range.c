#include "client/src/base/remote_range.h"

PbRange remote_range_encode(const struct remote_range *range)
{
    PbRange encoded = pb_range();
    encoded.lease_id = range->lease_id;
    encoded.allocation_id = range->allocation_id;
    encoded.offset = range->offset;
    encoded.size_bytes = range->size_bytes;
    return encoded;
}

struct range_cursor range_cursor_start(const struct remote_range *ranges, size_t count)
{
    struct range_cursor cursor = {.next = ranges};
    for (size_t i = 0; i < count; i++) {
        INVARIANT(ranges[i].size_bytes > 0 && ranges[i].server == ranges->server);
        cursor.left_bytes += ranges[i].size_bytes;
    }
    return cursor;
}

struct remote_range range_cursor_take(struct range_cursor *cursor, uint64_t most)
{
    INVARIANT(cursor->left_bytes > 0 && most > 0);
    struct remote_range piece = *cursor->next;
    piece.offset += cursor->offset;
    piece.size_bytes = min_u64(piece.size_bytes - cursor->offset, most);
    if (piece.host)
        piece.host += cursor->offset;

    cursor->offset += piece.size_bytes;
    SUBTRACT(cursor->left_bytes, piece.size_bytes);
    if (cursor->offset == cursor->next->size_bytes) {
        cursor->next++;
        cursor->offset = 0;
    }
    return piece;
}
