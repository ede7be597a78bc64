#include "server/device/transfer.h"

#include "server/device/health.h"
#include "server/device/lock.h"

struct piece {
    struct device *device;
    const struct alloc_range *ranges;
    size_t count;
    uint64_t started_at;
    struct allocation *allocations[MAX_PIECE_RANGES];
    struct backend_interval intervals[MAX_PIECE_RANGES];
};

/* Finds where the ranges lie, and keeps their memory from being used again until unpin. */
static gpupool_error *pin(struct piece *piece, struct device *device,
                          const struct alloc_range *ranges, size_t count)
{
    INVARIANT(count <= MAX_PIECE_RANGES);
    gpupool_error *error = NULL;
    piece->device = device;
    piece->ranges = ranges;
    piece->count = count;
    struct ledger *ledger = device_enter(device);
    for (size_t i = 0; i < count && !error; i++)
        error = allocation_resolve(ledger, &ranges[i], &piece->allocations[i]);
    for (size_t i = 0; i < count && !error; i++) {
        struct allocation *allocation = piece->allocations[i];

        allocation_pin(allocation, &ranges[i]);
        piece->intervals[i] = (struct backend_interval){
            allocation_address(ledger, allocation) + ranges[i].offset, ranges[i].size_bytes,
            allocation->spec.heap, allocation->dedicated != NULL};
    }
    device_leave(device);
    piece->started_at = monotonic_ns();
    return error;
}

/* `calls` is the counter of the transfer's direction. */
static gpupool_error *unpin(struct piece *piece, gpupool_error *error, enum counting counting,
                            uint64_t *calls)
{
    uint64_t elapsed = monotonic_ns() - piece->started_at, bytes = 0;
    struct activity *activity = &device_enter(piece->device)->activity;
    for (size_t i = 0; i < piece->count; i++) {
        allocation_unpin(piece->allocations[i], &piece->ranges[i]);
        bytes += piece->intervals[i].size;
    }
    if (!error && counting != COUNT_NOTHING) {
        activity->total_transferred_bytes += bytes;
        activity->transfer_nanoseconds += elapsed;
        if (counting == COUNT_BYTES_AND_CALL)
            (*calls)++;
    }
    error = device_note_error(piece->device, error);
    device_leave(piece->device);
    return error;
}

gpupool_error *device_check_range(struct device *device, const struct alloc_range *range)
{
    struct allocation *allocation;
    gpupool_error *error = allocation_resolve(device_enter(device), range, &allocation);
    device_leave(device);
    return error;
}

gpupool_error *device_move_in_place(struct device *device, const struct alloc_range *range,
                                    struct byte_mover mover, enum counting counting,
                                    size_t *out_moved_bytes)
{
    INVARIANT(device->backend->is_host_memory && range->size_bytes <= PIECE_BYTES);
    struct activity *activity = &device->ledger.activity;
    struct piece piece;
    TRY(pin(&piece, device, range, 1));
    struct backend_interval *moved = &piece.intervals[0];
    moved->size = mover_move(mover, (void *)(uintptr_t)moved->address, moved->size);
    *out_moved_bytes = moved->size;
    return unpin(&piece, NULL, counting,
                 range->is_target ? &activity->host_to_device_transfers
                                  : &activity->device_to_host_transfers);
}

gpupool_error *device_write(struct device *device, const struct alloc_range *targets, size_t count,
                            struct iov_reader *source, enum counting counting)
{
    struct piece piece;
    TRY(pin(&piece, device, targets, count));
    gpupool_error *error =
        device->backend->ops->write(device->backend, piece.intervals, count, source);
    return unpin(&piece, error, counting, &device->ledger.activity.host_to_device_transfers);
}

gpupool_error *device_read(struct device *device, void *target, const struct alloc_range *sources,
                           size_t count, enum counting counting)
{
    struct piece piece;
    TRY(pin(&piece, device, sources, count));
    gpupool_error *error =
        device->backend->ops->read(device->backend, target, piece.intervals, count);
    return unpin(&piece, error, counting, &device->ledger.activity.device_to_host_transfers);
}

gpupool_error *device_fill(struct device *device, const struct alloc_range *target, uint8_t value)
{
    struct piece piece;
    TRY(pin(&piece, device, target, 1));
    gpupool_error *error = device->backend->ops->fill(device->backend, piece.intervals, 1, value);
    return unpin(&piece, error, COUNT_NOTHING, NULL);
}

gpupool_error *device_copy(struct device *device, const struct alloc_range *target,
                           const struct alloc_range *source)
{
    struct piece piece;
    const struct alloc_range ranges[] = {*target, *source};
    TRY(pin(&piece, device, ranges, 2));
    gpupool_error *error =
        device->backend->ops->copy(device->backend, piece.intervals[0], piece.intervals[1]);
    return unpin(&piece, error, COUNT_NOTHING, NULL);
}
