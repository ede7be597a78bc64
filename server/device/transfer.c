/* One piece of a write, read, fill or copy. */
#include "server/device/device.h"

struct piece {
    struct device *device;
    const struct range *ranges;
    size_t count;
    uint64_t started_at;
    struct allocation *allocations[MAX_PIECE_RANGES];
    struct segment segments[MAX_PIECE_RANGES];
};

/* Targets are marked dirty before any byte moves, so a piece that fails half-way is still cleared.
 */
static gpupool_error *pin(struct piece *piece, struct device *device, const struct range *ranges,
                          size_t count)
{
    gpupool_error *error = NULL;
    piece->device = device;
    piece->ranges = ranges;
    piece->count = count;
    struct books *books = device_lock(device);
    for (size_t i = 0; i < count && !error; i++)
        error = allocation_resolve(books, &ranges[i], &piece->allocations[i]);
    for (size_t i = 0; i < count && !error; i++) {
        struct allocation *allocation = piece->allocations[i];
        uint64_t offset = ranges[i].offset, size = ranges[i].size_bytes;
        allocation->pins++;
        allocation->write_pins += ranges[i].is_target;
        if (ranges[i].is_target && !allocation->slab)
            dirty_mark(&allocation->dirty, (struct interval){offset, offset + size});
        piece->segments[i] = (struct segment){allocation_address(books, allocation) + offset, size,
                                              allocation->spec.heap, allocation->slab != NULL};
    }
    device_unlock(device);
    piece->started_at = monotonic_ns();
    return error;
}

/* `calls` is the counter of the transfer's direction. */
static gpupool_error *unpin(struct piece *piece, gpupool_error *error, enum tally tally,
                            uint64_t *calls)
{
    uint64_t elapsed = monotonic_ns() - piece->started_at, bytes = 0;
    struct activity *activity = &device_lock(piece->device)->activity;
    for (size_t i = 0; i < piece->count; i++) {
        piece->allocations[i]->pins--;
        piece->allocations[i]->write_pins -= piece->ranges[i].is_target;
        bytes += piece->segments[i].size;
    }
    if (!error && tally != TALLY_NOTHING) {
        activity->total_transferred_bytes += bytes;
        activity->transfer_nanoseconds += elapsed;
        *calls += tally == TALLY_BYTES_AND_CALL;
    }
    error = device_note_error(piece->device, error);
    device_unlock(piece->device);
    return error;
}

gpupool_error *device_check_range(struct device *device, const struct range *range)
{
    struct allocation *allocation;
    gpupool_error *error = allocation_resolve(device_lock(device), range, &allocation);
    device_unlock(device);
    return error;
}

gpupool_error *device_write(struct device *device, const struct range *targets, size_t count,
                            struct parts *source, enum tally tally)
{
    struct piece piece;
    TRY(pin(&piece, device, targets, count));
    return unpin(&piece,
                 device->backend->ops->write(device->backend, piece.segments, count, source), tally,
                 &device->books.activity.host_to_device_transfers);
}

gpupool_error *device_read(struct device *device, void *target, const struct range *sources,
                           size_t count, enum tally tally)
{
    struct piece piece;
    TRY(pin(&piece, device, sources, count));
    return unpin(&piece, device->backend->ops->read(device->backend, target, piece.segments, count),
                 tally, &device->books.activity.device_to_host_transfers);
}

gpupool_error *device_fill(struct device *device, const struct range *target, uint8_t value)
{
    struct piece piece;
    TRY(pin(&piece, device, target, 1));
    return unpin(&piece, device->backend->ops->fill(device->backend, piece.segments, 1, value),
                 TALLY_NOTHING, NULL);
}

gpupool_error *device_copy(struct device *device, const struct range *target,
                           const struct range *source)
{
    struct piece piece;
    const struct range ranges[] = {*target, *source};
    TRY(pin(&piece, device, ranges, 2));
    return unpin(&piece,
                 device->backend->ops->copy(device->backend, piece.segments[0], piece.segments[1]),
                 TALLY_NOTHING, NULL);
}
