/* A GPU, through the driver's virtual memory API. */
#include <stdlib.h>
#include <uv.h>

#include "common/cuda/nvml.h"
#include "common/limits.h"
#include "common/text.h"
#include "server/backend/cuda_properties.h"

/* NVML can be slow, and free memory is sampled before every plan. */
#define HEALTH_INTERVAL SECOND

/* A stream and its pinned staging slot. One operation borrows it, and drains it before returning,
 * so no queued work outlives a call and nothing here ever waits on a client. */
struct lane {
    CUstream stream;
    char *slot;
    bool busy;
};

struct gpu {
    struct backend backend;
    CUdevice device;
    CUcontext context;
    CUmemAllocationProp memory_kind;
    CUdeviceptr base;
    uint64_t address_bytes, mapped_bytes;
    uint64_t health_checked_at;
    uv_mutex_t lanes_lock;
    struct lane lanes[BACKEND_THREADS];
};

static struct gpu *gpu_of(struct backend *self)
{
    return CONTAINER_OF(self, struct gpu, backend);
}

/* The current context belongs to the thread, and any thread may come. */
static gpupool_error *enter(struct backend *self)
{
    return CUDA(cuCtxSetCurrent, gpu_of(self)->context);
}

static struct lane *borrow_lane(struct gpu *gpu)
{
    uv_mutex_lock(&gpu->lanes_lock);
    struct lane *lane = gpu->lanes;
    while (lane->busy)
        lane++;
    lane->busy = true;
    uv_mutex_unlock(&gpu->lanes_lock);
    return lane;
}

/* After a failed clean-up nobody knows what state the device is in, so it is given up. */
static gpupool_error *after_cleanup(gpupool_error *error, gpupool_error *cleanup)
{
    if (!cleanup)
        return error;
    gpupool_error *fatal = error_new(STATUS_DEVICE_FAILED, "%s", cleanup->message);
    error_free(cleanup);
    error_free(error);
    return fatal;
}

/* Waits even after `error`: earlier work must not land in memory that has changed hands. */
static gpupool_error *drain(struct lane *lane, gpupool_error *error)
{
    return after_cleanup(error, CUDA(cuStreamSynchronize, lane->stream));
}

static gpupool_error *return_lane(struct gpu *gpu, struct lane *lane, gpupool_error *error)
{
    uv_mutex_lock(&gpu->lanes_lock);
    lane->busy = false;
    uv_mutex_unlock(&gpu->lanes_lock);
    return error;
}

static gpupool_error *gpu_reserve_addresses(struct backend *self, uint64_t size)
{
    struct gpu *gpu = gpu_of(self);
    TRY(enter(self));
    TRY(CUDA(cuMemAddressReserve, &gpu->base, size, max_u64(self->granule_bytes, MAX_ALIGNMENT), 0,
             0));
    gpu->address_bytes = size;
    return NULL;
}

static gpupool_error *gpu_free_bytes(struct backend *self, uint64_t *out)
{
    struct gpu *gpu = gpu_of(self);
    if (monotonic_ns() - gpu->health_checked_at >= HEALTH_INTERVAL) {
        gpu->health_checked_at = monotonic_ns();
        if (nvml_is_lost(self->properties.uuid))
            return error_new(STATUS_DEVICE_FAILED,
                             "NVML says that the GPU is lost or needs a reset");
    }
    size_t free_bytes = 0, total_bytes = 0;
    TRY(enter(self));
    TRY(CUDA(cuMemGetInfo_v2, &free_bytes, &total_bytes));
    *out = free_bytes;
    return NULL;
}

static gpupool_error *gpu_create(struct backend *self, uint64_t size, uint64_t *out_handle)
{
    CUmemGenericAllocationHandle handle = 0;
    TRY(enter(self));
    TRY(CUDA(cuMemCreate, &handle, size, &gpu_of(self)->memory_kind, 0));
    *out_handle = handle;
    return NULL;
}

static gpupool_error *gpu_release(struct backend *self, uint64_t handle, uint64_t size)
{
    (void)size;
    TRY(enter(self));
    return CUDA(cuMemRelease, handle);
}

static gpupool_error *gpu_unmap(struct backend *self, struct segment where)
{
    TRY(enter(self));
    TRY(CUDA(cuMemUnmap, gpu_of(self)->base + where.address, where.size));
    gpu_of(self)->mapped_bytes -= where.size;
    return NULL;
}

static gpupool_error *gpu_map(struct backend *self, struct segment where, uint64_t handle)
{
    struct gpu *gpu = gpu_of(self);
    CUmemAccessDesc access = {gpu->memory_kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    TRY(enter(self));
    TRY(CUDA(cuMemMap, gpu->base + where.address, where.size, 0, handle, 0));
    gpu->mapped_bytes += where.size;
    gpupool_error *error = CUDA(cuMemSetAccess, gpu->base + where.address, where.size, &access, 1);
    return error ? after_cleanup(error, gpu_unmap(self, where)) : NULL;
}

static gpupool_error *gpu_write(struct backend *self, const struct segment *targets, size_t count,
                                struct parts *source)
{
    struct gpu *gpu = gpu_of(self);
    TRY(enter(self));
    struct lane *lane = borrow_lane(gpu);
    gpupool_error *error = NULL;
    char *staged = lane->slot;
    for (size_t i = 0; i < count && !error; staged += targets[i++].size) {
        parts_read(source, staged, targets[i].size);
        error = CUDA(cuMemcpyHtoDAsync_v2, gpu->base + targets[i].address, staged, targets[i].size,
                     lane->stream);
    }
    return return_lane(gpu, lane, drain(lane, error));
}

static gpupool_error *gpu_read(struct backend *self, void *target, const struct segment *sources,
                               size_t count)
{
    struct gpu *gpu = gpu_of(self);
    TRY(enter(self));
    struct lane *lane = borrow_lane(gpu);
    gpupool_error *error = NULL;
    size_t staged = 0;
    for (size_t i = 0; i < count && !error; staged += sources[i++].size)
        error = CUDA(cuMemcpyDtoHAsync_v2, lane->slot + staged, gpu->base + sources[i].address,
                     sources[i].size, lane->stream);
    if (!(error = drain(lane, error)))
        memcpy(target, lane->slot, staged);
    return return_lane(gpu, lane, error);
}

static gpupool_error *gpu_fill(struct backend *self, const struct segment *targets, size_t count,
                               uint8_t value)
{
    struct gpu *gpu = gpu_of(self);
    TRY(enter(self));
    struct lane *lane = borrow_lane(gpu);
    gpupool_error *error = NULL;
    for (size_t i = 0; i < count && !error; i++)
        error = CUDA(cuMemsetD8Async, gpu->base + targets[i].address, value, targets[i].size,
                     lane->stream);
    return return_lane(gpu, lane, drain(lane, error));
}

static gpupool_error *gpu_copy(struct backend *self, uint64_t target, struct segment source)
{
    struct gpu *gpu = gpu_of(self);
    TRY(enter(self));
    struct lane *lane = borrow_lane(gpu);
    gpupool_error *error = CUDA(cuMemcpyDtoDAsync_v2, gpu->base + target,
                                gpu->base + source.address, source.size, lane->stream);
    return return_lane(gpu, lane, drain(lane, error));
}

/* Failures are ignored: the process is about to end, which frees it all. */
static void gpu_close(struct backend *self)
{
    struct gpu *gpu = gpu_of(self);
    if (gpu->context) {
        cuda.cuCtxSetCurrent(gpu->context);
        for (size_t i = 0; i < BACKEND_THREADS; i++) {
            if (gpu->lanes[i].stream)
                cuda.cuStreamDestroy_v2(gpu->lanes[i].stream);
            if (gpu->lanes[i].slot)
                cuda.cuMemFreeHost(gpu->lanes[i].slot);
        }
        if (gpu->address_bytes && !gpu->mapped_bytes)
            cuda.cuMemAddressFree(gpu->base, gpu->address_bytes);
        cuda.cuCtxSetCurrent(NULL);
        cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
    }
    uv_mutex_destroy(&gpu->lanes_lock);
    free(gpu);
    nvml_close();
}

static const struct backend_ops gpu_ops = {
    .reserve_addresses = gpu_reserve_addresses,
    .free_bytes = gpu_free_bytes,
    .create = gpu_create,
    .release = gpu_release,
    .map = gpu_map,
    .unmap = gpu_unmap,
    .write = gpu_write,
    .read = gpu_read,
    .fill = gpu_fill,
    .copy = gpu_copy,
    .close = gpu_close,
};

static gpupool_error *start(struct gpu *gpu, int ordinal)
{
    TRY(CUDA(cuDeviceGet, &gpu->device, ordinal));
    TRY(cuda_read_properties(gpu->device, &gpu->backend.properties));
    /* By default a waiting thread spins a whole core. */
    TRY(CUDA(cuDevicePrimaryCtxSetFlags_v2, gpu->device, CU_CTX_SCHED_BLOCKING_SYNC));
    CUcontext context = NULL;
    TRY(CUDA(cuDevicePrimaryCtxRetain, &context, gpu->device));
    gpu->context = context;
    TRY(enter(&gpu->backend));

    size_t granule_bytes = 0;
    gpu->memory_kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    gpu->memory_kind.location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
    TRY(CUDA(cuMemGetAllocationGranularity, &granule_bytes, &gpu->memory_kind,
             CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    if (!is_power_of_two(granule_bytes))
        return error_new(STATUS_DEVICE_FAILED,
                         "the GPU's granule of %zu bytes is not a power of two", granule_bytes);
    gpu->backend.granule_bytes = max_u64(granule_bytes, gpu->backend.granule_bytes);

    for (size_t i = 0; i < BACKEND_THREADS; i++) {
        void *slot = NULL;
        TRY(CUDA(cuStreamCreate, &gpu->lanes[i].stream, CU_STREAM_NON_BLOCKING));
        TRY(CUDA(cuMemHostAlloc, &slot, PIECE_BYTES, 0));
        gpu->lanes[i].slot = slot;
    }
    return NULL;
}

static struct gpu *gpu_new(void)
{
    struct gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return NULL;
    gpu->backend = (struct backend){
        .ops = &gpu_ops,
        .properties = {.kind = DEVICE_KIND_CUDA, .name = "CUDA device"},
        .granule_bytes = 2 * MIB,
    };
    uv_mutex_init(&gpu->lanes_lock);
    nvml_open();
    return gpu;
}

gpupool_error *cuda_backends_open(struct backend *out[MAX_DEVICES], size_t *out_count)
{
    int count = 0;
    gpupool_error *driver_error = cuda_load();
    if (!driver_error)
        driver_error = CUDA(cuDeviceGetCount, &count);
    if (error_is(driver_error, STATUS_NOT_FOUND))
        return driver_error;
    if (!driver_error && count <= 0)
        return error_new(STATUS_NOT_FOUND, "the CUDA driver sees no GPU");

    size_t wanted = driver_error ? 1 : min_u64((uint64_t)count, MAX_DEVICES);
    for (size_t i = 0; i < wanted; i++) {
        struct gpu *gpu = gpu_new();
        if (!gpu) {
            while (i > 0)
                gpu_close(out[--i]);
            error_free(driver_error);
            return error_no_memory();
        }
        struct properties *properties = &gpu->backend.properties;
        gpupool_error *error = driver_error ? driver_error : start(gpu, (int)i);
        if (error)
            text_copy(properties->unavailable_reason, sizeof properties->unavailable_reason,
                      error->message);
        error_free(error);
        out[i] = &gpu->backend;
    }
    *out_count = wanted;
    return NULL;
}
