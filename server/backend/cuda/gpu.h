/* What the CUDA backend's files know of one GPU. */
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

struct granule {
    uint64_t address;
    CUdeviceptr gpu_address; /* Of write-combined memory, which the CPU reads very slowly. */
};

struct gpu {
    struct backend backend;
    CUdevice device;
    CUcontext context;

    /* The device heap is mapped by the driver's virtual memory calls. */
    CUmemAllocationProp extent_kind, dedicated_kind;
    /* The driver places the other heaps' memory itself, so each has a table of where its granules
     * are. Only this backend touches pooled memory, so it need not be contiguous. */
    struct granule *granules[HEAP_COUNT];

    uint64_t nvml_asked_at, bar1_free_bytes;
    uint64_t other_processes_found_at;
    struct other_processes other_processes;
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
static inline gpupool_error *after_cleanup(gpupool_error *error, gpupool_error *cleanup)
{
    if (!cleanup)
        return error;
    gpupool_error *fatal = error_new(STATUS_DEVICE_FAILED, "%s", cleanup->message);
    error_free(cleanup);
    error_free(error);
    return fatal;
}
