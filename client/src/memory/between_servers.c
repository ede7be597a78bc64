/* The copy has several parts. Each reads a piece and then writes it, so while one part reads,
 * another writes, and both links are busy. */
#include "client/src/memory/between_servers.h"

#include <stdlib.h>

#include "client/src/memory/parts.h"
#include "client/src/memory/stream.h"

/* Each piece waits for two round trips, so a small part is one piece. A larger one begins with a
 * piece that takes hardly longer than those. It then enlarges its pieces by as much as keeps them
 * within ROUND_TRIPS_IN_A_PIECE times as long. So a fast link needs little memory, and a long one
 * is soon kept full. */
#define SMALL_PART_BYTES (4 * MIB)
#define FIRST_PIECE_BYTES (64 * KIB)
#define LARGEST_PIECE_BYTES (256 * MIB)
enum { ROUND_TRIPS_IN_A_PIECE = 16 };

struct both_ends {
    struct remote_range target, source;
};

struct buffer {
    char *bytes;
    size_t size;
};

/* Without the memory, it stays as it is. */
static void grow(struct buffer *buffer, size_t size)
{
    char *bytes = size > buffer->size ? malloc(size) : NULL;
    if (!bytes)
        return;
    free(buffer->bytes);
    *buffer = (struct buffer){bytes, size};
}

static gpupool_error *copy_piece(struct remote_range to, struct remote_range from, char *buffer,
                                 const struct part *part, bool is_first)
{
    to.host = buffer;
    from.host = buffer;
    TRY(stream_piece(TO_HOST, &from, is_first, part->is_pointless));
    return stream_piece(TO_DEVICE, &to, is_first, part->is_pointless);
}

static gpupool_error *copy_part(const struct part *part, void *state)
{
    const struct both_ends *whole = state;
    struct remote_range target = part_of(whole->target, part),
                        source = part_of(whole->source, part);
    struct range_cursor writing = range_cursor_start(&target, 1);
    struct range_cursor reading = range_cursor_start(&source, 1);
    struct buffer buffer = {0};
    grow(&buffer, target.size_bytes <= SMALL_PART_BYTES ? target.size_bytes : FIRST_PIECE_BYTES);
    gpupool_error *error = buffer.bytes ? NULL : error_no_memory();

    uint64_t shortest_time = UINT64_MAX;
    while (writing.left_bytes && !error) {
        bool is_first = part->index == 0 && writing.left_bytes == target.size_bytes;
        uint64_t began_at = monotonic_ns();
        error = copy_piece(range_cursor_take(&writing, buffer.size),
                           range_cursor_take(&reading, buffer.size), buffer.bytes, part, is_first);
        uint64_t time = monotonic_ns() - began_at;
        shortest_time = min_u64(shortest_time, time);
        uint64_t factor = ROUND_TRIPS_IN_A_PIECE * shortest_time / max_u64(time, 1);
        grow(&buffer,
             min_u64(min_u64(factor * buffer.size, LARGEST_PIECE_BYTES), writing.left_bytes));
    }
    free(buffer.bytes);
    return error;
}

gpupool_error *copy_between_servers(struct remote_range target, struct remote_range source)
{
    INVARIANT(target.size_bytes == source.size_bytes);
    struct both_ends whole = {target, source};
    return parts_run(target.size_bytes > MAX_PARTS * PIECE_BYTES ? MAX_PARTS : 1, copy_part,
                     &whole);
}
