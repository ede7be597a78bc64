#include "server/backend/cuda/transfers.h"

#include "common/limits.h"
#include "server/backend/progress.h"

/* Bytes that are adjacent at an address of the host or of the GPU. Outside the device heap, a
 * pool's addresses are not: each granule lies wherever the driver put it. */
struct flat_interval {
    uint64_t address, size;
    bool is_host;
    CUdeviceptr gpu_address; /* Of host memory that the GPU had better read. */
};

static void *host_pointer(struct flat_interval flat)
{
    return (void *)(uintptr_t)flat.address;
}

/* The flat interval that starts `offset` bytes into an interval of the backend's. */
static struct flat_interval flat_at(const struct gpu *gpu, struct backend_interval interval,
                                    uint64_t offset)
{
    uint64_t address = interval.address + offset, size = interval.size - offset;
    if (interval.heap == HEAP_DEVICE || interval.is_dedicated)
        return (struct flat_interval){address, size, interval.heap != HEAP_DEVICE, 0};
    uint64_t granule_bytes = gpu->backend.granule_bytes, within = address % granule_bytes;
    struct granule granule = gpu->granules[interval.heap][address / granule_bytes];
    return (struct flat_interval){granule.address + within, min_u64(size, granule_bytes - within),
                                  interval.heap != HEAP_MANAGED,
                                  granule.gpu_address ? granule.gpu_address + within : 0};
}

/* One operation's work on its lane. After an error nothing more is queued. */
struct operation {
    struct gpu *gpu;
    struct lane *lane;
    bool has_queued;
    gpupool_error *error;
};

static struct operation begin(struct backend *self)
{
    struct gpu *gpu = gpu_of(self);
    struct operation operation = {.gpu = gpu, .lane = gpu->lanes, .error = gpu_enter(self)};
    uv_mutex_lock(&gpu->lanes_lock);
    while (operation.lane->busy) {
        operation.lane++;
        /* There is a lane for each thread that may be inside the backend. */
        INVARIANT(operation.lane < gpu->lanes + BACKEND_THREADS);
    }
    operation.lane->busy = true;
    uv_mutex_unlock(&gpu->lanes_lock);
    return operation;
}

/* Waits even after an error: earlier work must not land in memory that has changed hands. */
static void drain(struct operation *operation)
{
    if (operation->has_queued)
        operation->error =
            after_cleanup(operation->error, CUDA(cuStreamSynchronize, operation->lane->stream));
    operation->has_queued = false;
}

static gpupool_error *end(struct operation *operation)
{
    drain(operation);
    uv_mutex_lock(&operation->gpu->lanes_lock);
    INVARIANT(operation->lane->busy);
    operation->lane->busy = false;
    uv_mutex_unlock(&operation->gpu->lanes_lock);
    return operation->error;
}

/* Moves as much as both hold, and returns how much that is. */
static uint64_t move(struct operation *operation, struct flat_interval to,
                     struct flat_interval from)
{
    INVARIANT(!operation->error);
    uint64_t size = min_u64(to.size, from.size);
    CUstream stream = operation->lane->stream;
    progress_note();
    if (to.is_host && from.gpu_address)
        from = (struct flat_interval){.address = from.gpu_address, .size = size};
    if (to.is_host && from.is_host) {
        memcpy(host_pointer(to), host_pointer(from), size);
        return size;
    }
    operation->has_queued = true;
    if (from.is_host)
        operation->error = CUDA(cuMemcpyHtoDAsync_v2, to.address, host_pointer(from), size, stream);
    else if (to.is_host)
        operation->error = CUDA(cuMemcpyDtoHAsync_v2, host_pointer(to), from.address, size, stream);
    else
        operation->error = CUDA(cuMemcpyDtoDAsync_v2, to.address, from.address, size, stream);
    return size;
}

static struct flat_interval pinned_at(const char *bytes)
{
    return (struct flat_interval){(uintptr_t)bytes, UINT64_MAX, true, 0};
}

/* Takes the source's next bytes, and gives them in pinned memory: where they are, or in `slot`. */
static const char *take_pinned(const struct backend *self, struct iov_reader *source, size_t size,
                               char *slot)
{
    struct iov_reader rest = *source;
    struct iovec next = iov_reader_next(&rest, size);
    if (next.iov_len == size && backend_is_in_staging(self, next.iov_base)) {
        *source = rest;
        return next.iov_base;
    }
    iov_reader_read(source, slot, size);
    return slot;
}

gpupool_error *gpu_write(struct backend *self, const struct backend_interval *targets, size_t count,
                         struct iov_reader *source)
{
    struct operation operation = begin(self);
    uint64_t staged = 0;
    for (size_t i = 0; i < count; i++) {
        struct flat_interval flat;
        for (uint64_t done = 0; done < targets[i].size && !operation.error; done += flat.size) {
            flat = flat_at(operation.gpu, targets[i], done);
            if (flat.is_host) {
                iov_reader_read(source, host_pointer(flat), flat.size);
            } else {
                INVARIANT(range_fits(staged, flat.size, PIECE_BYTES));
                const char *pinned =
                    take_pinned(self, source, flat.size, operation.lane->slot + staged);
                staged += move(&operation, flat, pinned_at(pinned));
            }
        }
    }
    return end(&operation);
}

gpupool_error *gpu_read(struct backend *self, void *target, const struct backend_interval *sources,
                        size_t count)
{
    struct operation operation = begin(self);
    char *pinned = backend_is_in_staging(self, target) ? target : operation.lane->slot;
    uint64_t staged = 0;
    for (size_t i = 0; i < count; i++) {
        INVARIANT(operation.error || range_fits(staged, sources[i].size, PIECE_BYTES));
        for (uint64_t done = 0; done < sources[i].size && !operation.error;) {
            uint64_t size = move(&operation, pinned_at(pinned + staged),
                                 flat_at(operation.gpu, sources[i], done));
            done += size;
            staged += size;
        }
    }
    drain(&operation);
    if (!operation.error && pinned != target)
        memcpy(target, pinned, staged);
    return end(&operation);
}

gpupool_error *gpu_fill(struct backend *self, const struct backend_interval *targets, size_t count,
                        uint8_t value)
{
    struct operation operation = begin(self);
    for (size_t i = 0; i < count; i++) {
        struct flat_interval flat;
        for (uint64_t done = 0; done < targets[i].size && !operation.error; done += flat.size) {
            flat = flat_at(operation.gpu, targets[i], done);
            progress_note();
            if (flat.is_host) {
                memset(host_pointer(flat), value, flat.size);
            } else {
                operation.has_queued = true;
                operation.error =
                    CUDA(cuMemsetD8Async, flat.address, value, flat.size, operation.lane->stream);
            }
        }
    }
    return end(&operation);
}

gpupool_error *gpu_copy(struct backend *self, struct backend_interval target,
                        struct backend_interval source)
{
    INVARIANT(target.size == source.size);
    struct operation operation = begin(self);
    for (uint64_t done = 0; done < target.size && !operation.error;)
        done += move(&operation, flat_at(operation.gpu, target, done),
                     flat_at(operation.gpu, source, done));
    return end(&operation);
}
