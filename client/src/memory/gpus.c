#include "client/src/memory/gpus.h"

#include <pthread.h>
#include <string.h>
#include <strings.h>

#include "common/uuid.h"

/* Written once, before is_loaded. */
static CUdevice devices[MAX_GPUS];
static int device_count;

static gpupool_error *list_devices(void)
{
    int count = 0;
    TRY(cuda_load());
    TRY(CUDA(cuDeviceGetCount, &count));
    for (device_count = 0; device_count < count && device_count < MAX_GPUS; device_count++)
        TRY(CUDA(cuDeviceGet, &devices[device_count], device_count));
    return NULL;
}

static gpupool_error *load_driver(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_loaded;
    pthread_mutex_lock(&lock);
    gpupool_error *error = NULL;
    if (!is_loaded)
        error = list_devices();
    is_loaded = !error;
    pthread_mutex_unlock(&lock);
    return error;
}

gpupool_error *gpu_find(const char *uuid, int *out)
{
    /* The prefix tells a MIG slice from a GPU, and is not part of the number. */
    const char *wanted = strchr(uuid, '-');
    TRY(load_driver());
    for (int ordinal = 0; wanted && ordinal < device_count; ordinal++) {
        CUuuid bytes;
        char text[64];
        TRY(CUDA(cuDeviceGetUuid_v2, &bytes, devices[ordinal]));
        format_uuid(text, sizeof text, "-", (const uint8_t *)bytes.bytes);
        if (strcasecmp(text, wanted) == 0) {
            *out = ordinal;
            return NULL;
        }
    }
    return error_new(STATUS_NOT_FOUND,
                     "it is not among the %d that CUDA shows; check CUDA_VISIBLE_DEVICES and the "
                     "container's GPUs",
                     device_count);
}

gpupool_error *gpu_retain(int ordinal, CUcontext *out)
{
    INVARIANT(ordinal >= 0 && ordinal < device_count);
    CUcontext context = NULL;
    TRY(CUDA(cuDevicePrimaryCtxRetain, &context, devices[ordinal]));
    *out = context;
    return NULL;
}

void gpu_release(int ordinal)
{
    INVARIANT(ordinal >= 0 && ordinal < device_count);
    (void)cuda.cuDevicePrimaryCtxRelease_v2(devices[ordinal]);
}

gpupool_error *gpu_pins_read_only(int ordinal, bool *out)
{
    INVARIANT(ordinal >= 0 && ordinal < device_count);
    int can = 0;
    TRY(CUDA(cuDeviceGetAttribute, &can, CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
             devices[ordinal]));
    *out = can;
    return NULL;
}

gpu_set gpu_peers(int ordinal)
{
    INVARIANT(ordinal >= 0 && ordinal < device_count);
    gpu_set peers = 0;
    for (int other = 0; other < device_count; other++) {
        int is_peer = 0;
        if (other != ordinal &&
            cuda.cuDeviceCanAccessPeer(&is_peer, devices[other], devices[ordinal]) ==
                CUDA_SUCCESS &&
            is_peer)
            peers |= gpu_bit(other);
    }
    return peers;
}

static gpupool_error *wait_for(int ordinal)
{
    unsigned flags = 0;
    int has_context = 0;
    CUcontext context = NULL;
    TRY(CUDA(cuDevicePrimaryCtxGetState, devices[ordinal], &flags, &has_context));
    if (!has_context)
        return NULL;
    TRY(gpu_retain(ordinal, &context));
    gpupool_error *error = CUDA(cuCtxPushCurrent_v2, context);
    if (!error) {
        error = cuda_error(cuda.cuCtxSynchronize(), "cuCtxSynchronize");
        error = error_first(error, CUDA(cuCtxPopCurrent_v2, &context));
    }
    gpu_release(ordinal);
    return error;
}

gpupool_error *gpus_wait(gpu_set gpus)
{
    for (int ordinal = 0; gpus && ordinal < device_count; ordinal++)
        if (gpus & gpu_bit(ordinal))
            TRY(wait_for(ordinal));
    return NULL;
}
