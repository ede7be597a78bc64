/* Moving a GPU's bytes. The CPU moves those in host memory, and a stream the rest. */
#include "server/backend/cuda_gpu.h"

/* Adjacent bytes, at an address of the host or of the GPU. */
struct run {
    uint64_t address, size;
    bool is_host;
};

static void *host_pointer(struct run run)
{
    return (void *)(uintptr_t)run.address;
}

/* The run that starts `offset` bytes into a segment. */
static struct run run_at(const struct gpu *gpu, struct segment segment, uint64_t offset)
{
    uint64_t address = segment.address + offset, size = segment.size - offset;
    if (segment.heap == HEAP_DEVICE || segment.is_in_slab)
        return (struct run){address, size, segment.heap != HEAP_DEVICE};
    uint64_t granule_bytes = gpu->backend.granule_bytes, within = address % granule_bytes;
    return (struct run){gpu->granules[segment.heap][address / granule_bytes] + within,
                        min_u64(size, granule_bytes - within), segment.heap != HEAP_MANAGED};
}

/* One operation's work on its lane. After an error nothing more is queued. */
struct batch {
    struct gpu *gpu;
    struct lane *lane;
    bool has_queued;
    gpupool_error *error;
};

static struct batch begin(struct backend *self)
{
    struct batch batch = {
        .gpu = gpu_of(self), .lane = gpu_of(self)->lanes, .error = gpu_enter(self)};
    uv_mutex_lock(&batch.gpu->lanes_lock);
    while (batch.lane->busy)
        batch.lane++;
    batch.lane->busy = true;
    uv_mutex_unlock(&batch.gpu->lanes_lock);
    return batch;
}

/* Waits even after an error: earlier work must not land in memory that has changed hands. */
static void drain(struct batch *batch)
{
    if (batch->has_queued)
        batch->error = after_cleanup(batch->error, CUDA(cuStreamSynchronize, batch->lane->stream));
    batch->has_queued = false;
}

static gpupool_error *end(struct batch *batch)
{
    drain(batch);
    uv_mutex_lock(&batch->gpu->lanes_lock);
    batch->lane->busy = false;
    uv_mutex_unlock(&batch->gpu->lanes_lock);
    return batch->error;
}

/* Moves as much as both runs hold, and returns how much that is. */
static uint64_t move(struct batch *batch, struct run to, struct run from)
{
    uint64_t size = min_u64(to.size, from.size);
    CUstream stream = batch->lane->stream;
    if (to.is_host && from.is_host) {
        memcpy(host_pointer(to), host_pointer(from), size);
        return size;
    }
    batch->has_queued = true;
    batch->error =
        from.is_host ? CUDA(cuMemcpyHtoDAsync_v2, to.address, host_pointer(from), size, stream)
        : to.is_host ? CUDA(cuMemcpyDtoHAsync_v2, host_pointer(to), from.address, size, stream)
                     : CUDA(cuMemcpyDtoDAsync_v2, to.address, from.address, size, stream);
    return size;
}

static struct run slot_at(const struct batch *batch, uint64_t offset)
{
    return (struct run){(uintptr_t)batch->lane->slot + offset, UINT64_MAX, true};
}

gpupool_error *gpu_write(struct backend *self, const struct segment *targets, size_t count,
                         struct parts *source)
{
    struct batch batch = begin(self);
    uint64_t staged = 0;
    for (size_t i = 0; i < count; i++) {
        struct run run;
        for (uint64_t done = 0; done < targets[i].size && !batch.error; done += run.size) {
            run = run_at(batch.gpu, targets[i], done);
            parts_read(source, host_pointer(run.is_host ? run : slot_at(&batch, staged)), run.size);
            if (!run.is_host)
                staged += move(&batch, run, slot_at(&batch, staged));
        }
    }
    return end(&batch);
}

gpupool_error *gpu_read(struct backend *self, void *target, const struct segment *sources,
                        size_t count)
{
    struct batch batch = begin(self);
    uint64_t staged = 0;
    for (size_t i = 0; i < count; i++) {
        for (uint64_t done = 0, size; done < sources[i].size && !batch.error;
             done += size, staged += size)
            size = move(&batch, slot_at(&batch, staged), run_at(batch.gpu, sources[i], done));
    }
    drain(&batch);
    if (!batch.error)
        memcpy(target, batch.lane->slot, staged);
    return end(&batch);
}

gpupool_error *gpu_fill(struct backend *self, const struct segment *targets, size_t count,
                        uint8_t value)
{
    struct batch batch = begin(self);
    for (size_t i = 0; i < count; i++) {
        struct run run;
        for (uint64_t done = 0; done < targets[i].size && !batch.error; done += run.size) {
            run = run_at(batch.gpu, targets[i], done);
            batch.has_queued |= !run.is_host;
            if (run.is_host)
                memset(host_pointer(run), value, run.size);
            else
                batch.error =
                    CUDA(cuMemsetD8Async, run.address, value, run.size, batch.lane->stream);
        }
    }
    return end(&batch);
}

gpupool_error *gpu_copy(struct backend *self, struct segment target, struct segment source)
{
    struct batch batch = begin(self);
    for (uint64_t done = 0; done < target.size && !batch.error;)
        done += move(&batch, run_at(batch.gpu, target, done), run_at(batch.gpu, source, done));
    return end(&batch);
}
