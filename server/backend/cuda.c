/* A GPU's start and end, and its extents. */
#include <stdlib.h>

#include "common/cuda/nvml.h"
#include "common/limits.h"
#include "common/text.h"
#include "server/backend/cuda_gpu.h"

/* NVML can be slow, and free memory is sampled before every plan. */
#define NVML_INTERVAL (500 * MILLISECOND)

gpupool_error *after_cleanup(gpupool_error *error, gpupool_error *cleanup)
{
    if (!cleanup)
        return error;
    gpupool_error *fatal = error_new(STATUS_DEVICE_FAILED, "%s", cleanup->message);
    error_free(cleanup);
    error_free(error);
    return fatal;
}

static gpupool_error *gpu_reserve_addresses(struct backend *self, enum heap_kind heap,
                                            uint64_t size, uint64_t *out_base)
{
    struct gpu *gpu = gpu_of(self);
    CUdeviceptr base = *out_base = 0;
    if (heap != HEAP_DEVICE) {
        gpu->granules[heap] = calloc(size / self->granule_bytes, sizeof(uint64_t));
        return gpu->granules[heap] ? NULL : error_no_memory();
    }
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemAddressReserve, &base, size, max_u64(self->granule_bytes, MAX_ALIGNMENT), 0, 0));
    *out_base = base;
    return NULL;
}

static gpupool_error *gpu_free_addresses(struct backend *self, uint64_t base, uint64_t size)
{
    TRY(gpu_enter(self));
    return CUDA(cuMemAddressFree, base, size);
}

static gpupool_error *gpu_sample(struct backend *self, struct sample *out)
{
    struct gpu *gpu = gpu_of(self);
    if (monotonic_ns() - gpu->nvml_asked_at >= NVML_INTERVAL) {
        gpu->nvml_asked_at = monotonic_ns();
        if (nvml_is_lost(self->properties.uuid))
            return error_new(STATUS_DEVICE_FAILED,
                             "NVML says that the GPU is lost or needs a reset");
        gpu->bar1_free_bytes = nvml_bar1_free_bytes(self->properties.uuid);
    }
    size_t free_bytes = 0, total_bytes = 0;
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemGetInfo_v2, &free_bytes, &total_bytes));
    *out = (struct sample){free_bytes, gpu->bar1_free_bytes};
    return NULL;
}

/* Outside the device heap, the handle is the memory's address. */
static gpupool_error *gpu_create(struct backend *self, enum heap_kind heap, uint64_t size,
                                 uint64_t *out_handle)
{
    unsigned long long handle = 0;
    void *pointer = NULL;
    unsigned flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP |
                     (heap == HEAP_WRITE_COMBINED ? CU_MEMHOSTALLOC_WRITECOMBINED : 0);
    TRY(gpu_enter(self));
    TRY(heap == HEAP_DEVICE    ? CUDA(cuMemCreate, &handle, size, &gpu_of(self)->memory_kind, 0)
        : heap == HEAP_MANAGED ? CUDA(cuMemAllocManaged, &handle, size, CU_MEM_ATTACH_GLOBAL)
                               : CUDA(cuMemHostAlloc, &pointer, size, flags));
    *out_handle = pointer ? (uintptr_t)pointer : handle;
    return NULL;
}

static gpupool_error *gpu_release(struct backend *self, enum heap_kind heap, uint64_t size,
                                  uint64_t handle)
{
    (void)size;
    TRY(gpu_enter(self));
    return heap == HEAP_DEVICE    ? CUDA(cuMemRelease, handle)
           : heap == HEAP_MANAGED ? CUDA(cuMemFree_v2, handle)
                                  : CUDA(cuMemFreeHost, (void *)(uintptr_t)handle);
}

static gpupool_error *gpu_unmap(struct backend *self, struct segment where)
{
    if (where.heap != HEAP_DEVICE)
        return NULL;
    TRY(gpu_enter(self));
    return CUDA(cuMemUnmap, where.address, where.size);
}

static gpupool_error *gpu_map(struct backend *self, struct segment where, uint64_t handle)
{
    struct gpu *gpu = gpu_of(self);
    if (where.heap != HEAP_DEVICE) {
        for (uint64_t at = 0; at < where.size; at += self->granule_bytes)
            gpu->granules[where.heap][(where.address + at) / self->granule_bytes] = handle + at;
        return NULL;
    }
    CUmemAccessDesc access = {gpu->memory_kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemMap, where.address, where.size, 0, handle, 0));
    gpupool_error *error = CUDA(cuMemSetAccess, where.address, where.size, &access, 1);
    return error ? after_cleanup(error, gpu_unmap(self, where)) : NULL;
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
        cuda.cuCtxSetCurrent(NULL);
        cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
    }
    for (size_t i = 0; i < HEAP_COUNT; i++)
        free(gpu->granules[i]);
    uv_mutex_destroy(&gpu->lanes_lock);
    free(gpu);
    nvml_close();
}

static const struct backend_ops gpu_ops = {
    .reserve_addresses = gpu_reserve_addresses,
    .free_addresses = gpu_free_addresses,
    .sample = gpu_sample,
    .create = gpu_create,
    .release = gpu_release,
    .map = gpu_map,
    .unmap = gpu_unmap,
    .create_slab = gpu_create_slab,
    .import_slab = gpu_import_slab,
    .export_slab = gpu_export_slab,
    .release_slab = gpu_release_slab,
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
    TRY(gpu_enter(&gpu->backend));

    int has_managed = 0;
    TRY(CUDA(cuDeviceGetAttribute, &has_managed, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, gpu->device));
    for (size_t i = 0; i < HEAP_COUNT; i++)
        gpu->backend.has_heap[i] = i != HEAP_MANAGED || has_managed;
    int can_export = 0, can_register = 0;
    TRY(CUDA(cuDeviceGetAttribute, &can_export,
             CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpu->device));
    TRY(CUDA(cuDeviceGetAttribute, &can_register, CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED,
             gpu->device));
    gpu->backend.can_map[HEAP_DEVICE] = can_export;
    gpu->backend.can_map[HEAP_PINNED] = can_register;

    size_t granule_bytes = 0;
    gpu->memory_kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    gpu->memory_kind.location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
    /* One granule serves extents and slabs, so it is that of the stricter kind. */
    CUmemAllocationProp strictest = gpu->memory_kind;
    strictest.requestedHandleTypes =
        can_export ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE;
    TRY(CUDA(cuMemGetAllocationGranularity, &granule_bytes, &strictest,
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
        .slack_bytes = 16 * MIB,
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
