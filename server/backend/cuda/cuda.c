/* The CUDA backend: its table of operations, and a GPU's start and end. */
#include <stdlib.h>

#include "common/cuda/nvml.h"
#include "common/limits.h"
#include "common/text.h"
#include "server/backend/cuda/dedicated.h"
#include "server/backend/cuda/extents.h"
#include "server/backend/cuda/gpu.h"
#include "server/backend/cuda/keepable.h"
#include "server/backend/cuda/other_processes.h"
#include "server/backend/cuda/properties.h"
#include "server/backend/cuda/transfers.h"

/* NVML can be slow, and free memory is sampled before every plan. */
#define NVML_INTERVAL (500 * MILLISECOND)

static gpupool_error *gpu_sample(struct backend *self, struct sample *out)
{
    struct gpu *gpu = gpu_of(self);
    if (monotonic_ns() - gpu->nvml_asked_at >= NVML_INTERVAL) {
        gpu->nvml_asked_at = monotonic_ns();
        if (nvml_is_lost(self->properties.uuid))
            return error_new(STATUS_DEVICE_FAILED,
                             "NVML says that the GPU is lost or needs a reset");
        gpu->bar1_free_bytes = nvml_bar1_free_bytes(self->properties.uuid);
        gpu_find_other_processes(gpu);
    }
    size_t free_bytes = 0, total_bytes = 0;
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemGetInfo_v2, &free_bytes, &total_bytes));
    *out = (struct sample){free_bytes, gpu->bar1_free_bytes, gpu->other_processes};
    return NULL;
}

/* Failures are ignored: the process is about to end, which frees it all. */
static void gpu_close(struct backend *self)
{
    struct gpu *gpu = gpu_of(self);
    if (gpu->context) {
        cuda.cuCtxSetCurrent(gpu->context);
        for (size_t i = 0; i < BACKEND_THREADS; i++) {
            INVARIANT(!gpu->lanes[i].busy);
            if (gpu->lanes[i].stream)
                cuda.cuStreamDestroy_v2(gpu->lanes[i].stream);
            if (gpu->lanes[i].slot)
                cuda.cuMemFreeHost(gpu->lanes[i].slot);
        }
        if (self->staging)
            cuda.cuMemFreeHost(self->staging);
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
    .create_dedicated = gpu_create_dedicated,
    .import_dedicated = gpu_import_dedicated,
    .export_dedicated = gpu_export_dedicated,
    .release_dedicated = gpu_release_dedicated,
    .make_keepable = gpu_make_keepable,
    .create_keepable = gpu_create_keepable,
    .import_extent = gpu_import_extent,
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
    int can_export = 0, can_register = 0, has_rdma = 0;
    TRY(CUDA(cuDeviceGetAttribute, &can_export,
             CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpu->device));
    TRY(CUDA(cuDeviceGetAttribute, &can_register, CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED,
             gpu->device));
    TRY(CUDA(cuDeviceGetAttribute, &has_rdma,
             CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, gpu->device));
    gpu->backend.can_map[HEAP_DEVICE] = can_export;
    gpu->backend.can_map[HEAP_PINNED] = can_register;

    size_t granule_bytes = 0;
    gpu->extent_kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    gpu->extent_kind.location = (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
    gpu->dedicated_kind = gpu->extent_kind;
    if (can_export)
        gpu->dedicated_kind.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    /* Without it, a client cannot register its mapping with a network card. */
    gpu->dedicated_kind.allocFlags.gpuDirectRDMACapable = has_rdma != 0;
    /* One granule serves extents and dedicated memory, so it is that of the stricter kind. */
    TRY(CUDA(cuMemGetAllocationGranularity, &granule_bytes, &gpu->dedicated_kind,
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
    void *staging = NULL;
    TRY(CUDA(cuMemHostAlloc, &staging, STAGING_BUFFERS * PIECE_BYTES, 0));
    gpu->backend.staging = staging;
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

/* Takes the error. A driver that is not ready yet may never answer this process otherwise, so that
 * stops the daemon, for its supervisor to start it again. */
static gpupool_error *note_failure(struct gpu *gpu, gpupool_error *error)
{
    struct properties *properties = &gpu->backend.properties;
    if (!error || error_is(error, STATUS_UNAVAILABLE))
        return error;
    text_copy(properties->unavailable_reason, sizeof properties->unavailable_reason,
              error->message);
    error_free(error);
    return NULL;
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

    /* A driver that fails shows as one unavailable device. */
    size_t wanted = 1, opened = 0;
    if (!driver_error)
        wanted = min_u64((uint64_t)count, MAX_DEVICES);
    gpupool_error *error = NULL;
    while (opened < wanted && !error) {
        struct gpu *gpu = gpu_new();
        if (!gpu) {
            error_free(driver_error);
            error = error_no_memory();
            break;
        }
        if (driver_error)
            error = note_failure(gpu, driver_error);
        else
            error = note_failure(gpu, start(gpu, (int)opened));
        out[opened++] = &gpu->backend;
    }
    while (error && opened > 0)
        gpu_close(out[--opened]);
    *out_count = opened;
    return error;
}
