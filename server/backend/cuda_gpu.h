/* One GPU. For the CUDA backend's own files. */
#pragma once

#include <uv.h>

#include "common/cuda/driver.h"
#include "server/backend/backend.h"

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

    /* The device heap is mapped by the driver's virtual memory calls. */
    CUmemAllocationProp memory_kind;
    /* The driver places the other heaps' memory itself, so each has a table of where its granules
     * are. Only this backend touches pooled memory, so it need not be contiguous. */
    uint64_t *granules[HEAP_COUNT];

    uint64_t nvml_asked_at, bar1_free_bytes;
    uv_mutex_t lanes_lock;
    struct lane lanes[BACKEND_THREADS];
};

static inline struct gpu *gpu_of(struct backend *self)
{
    return CONTAINER_OF(self, struct gpu, backend);
}

/* The current context belongs to the thread, and any thread may come. */
static inline gpupool_error *gpu_enter(struct backend *self)
{
    return CUDA(cuCtxSetCurrent, gpu_of(self)->context);
}

/* Takes both. After a failed clean-up nobody knows the device's state, so it is given up. */
gpupool_error *after_cleanup(gpupool_error *error, gpupool_error *cleanup);

/* Fills in as much as it can. It fails too if the GPU cannot run a pool. */
gpupool_error *cuda_read_properties(CUdevice device, struct properties *out);

gpupool_error *gpu_write(struct backend *self, const struct segment *targets, size_t count,
                         struct parts *source);
gpupool_error *gpu_read(struct backend *self, void *target, const struct segment *sources,
                        size_t count);
gpupool_error *gpu_fill(struct backend *self, const struct segment *targets, size_t count,
                        uint8_t value);
gpupool_error *gpu_copy(struct backend *self, struct segment target, struct segment source);

gpupool_error *gpu_create_slab(struct backend *self, struct backend_slab *slab);
gpupool_error *gpu_import_slab(struct backend *self, struct backend_slab *slab, int descriptor,
                               uint64_t used_bytes);
gpupool_error *gpu_export_slab(struct backend *self, struct backend_slab slab, int *out);
gpupool_error *gpu_release_slab(struct backend *self, struct backend_slab slab);
