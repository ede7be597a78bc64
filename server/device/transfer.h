/* One piece of a write, read, fill or copy. Each function takes the lock itself.
 *
 * All but the first move bytes. They pin the ranges for that one piece only, so a lease that ends
 * cuts a transfer off at its next piece. */
#pragma once

#include "server/device/state.h"

enum { MAX_PIECE_RANGES = 256 };

/* What a piece adds to the counters of transfers to and from the host. */
enum counting { COUNT_NOTHING, COUNT_BYTES, COUNT_BYTES_AND_CALL };

gpupool_error *device_check_range(struct device *device, const struct alloc_range *range);

/* Copies bytes between a connection and that memory without waiting, and returns how many. */
struct byte_mover {
    size_t (*move)(void *state, const struct iovec *parts, size_t count);
    void *state;
};

static inline size_t mover_move(struct byte_mover mover, void *bytes, size_t size)
{
    return mover.move(mover.state, &(struct iovec){bytes, size}, 1);
}

/* Has the mover copy straight to or from a range of host memory, on the calling thread. */
gpupool_error *device_move_in_place(struct device *device, const struct alloc_range *range,
                                    struct byte_mover mover, enum counting counting,
                                    size_t *out_moved_bytes);

/* These must run on one of the device's workers. */
gpupool_error *device_write(struct device *device, const struct alloc_range *targets, size_t count,
                            struct iov_reader *source, enum counting counting);
gpupool_error *device_read(struct device *device, void *target, const struct alloc_range *sources,
                           size_t count, enum counting counting);
gpupool_error *device_fill(struct device *device, const struct alloc_range *target, uint8_t value);
gpupool_error *device_copy(struct device *device, const struct alloc_range *target,
                           const struct alloc_range *source);
