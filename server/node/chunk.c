#include "server/node/chunk.h"

enum counting counting_for(_Atomic uint64_t *counted_on, const struct device *device)
{
    _Static_assert(MAX_DEVICES <= 64, "each device needs a bit");
    uint64_t bit = UINT64_C(1) << device->config.index;
    uint64_t counted_before = atomic_fetch_or(counted_on, bit);
    if (counted_before & bit)
        return COUNT_BYTES;
    return COUNT_BYTES_AND_CALL;
}

/* Moves the next ranges, as long as they are on one device and fit a piece. */
static gpupool_error *move_piece(struct transfer *transfer, struct device *device)
{
    struct chunk *chunk = CONTAINER_OF(transfer, struct chunk, transfer);
    struct alloc_range ranges[MAX_PIECE_RANGES];
    size_t count = 0;
    uint64_t size_bytes = 0;
    while (chunk->cursor.left_bytes && size_bytes < PIECE_BYTES && count < MAX_PIECE_RANGES &&
           range_cursor_device(&chunk->cursor, transfer->caller->node) == device) {
        ranges[count] = range_cursor_step(&chunk->cursor, PIECE_BYTES - size_bytes);
        size_bytes += ranges[count].size_bytes;
        count++;
    }

    enum counting counting = counting_for(chunk->counted_on, device);
    if (!chunk->target)
        return device_write(device, ranges, count, &chunk->source, counting);
    char *target = chunk->target;
    chunk->target += size_bytes;
    return device_read(device, target, ranges, count, counting);
}

void chunk_start(struct chunk *chunk, const struct caller *caller,
                 void (*on_end)(struct transfer *transfer, gpupool_error *error))
{
    INVARIANT(chunk->target || chunk->source.left_bytes == chunk->cursor.left_bytes);
    chunk->transfer = (struct transfer){
        .caller = caller, .cursor = &chunk->cursor, .move_piece = move_piece, .on_end = on_end};
    transfer_start(&chunk->transfer);
}
