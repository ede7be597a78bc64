/* A stand-in for the part of libcudart that PyTorch needs in order to allocate and copy. Preloaded,
 * it puts PyTorch's CUDA build on the fake driver. Kernels do nothing.
 *
 * The runtime's error codes, streams and flags are the driver's, so its header is not needed. A
 * call that is missing here goes to the real libcudart, which cannot use the fake and fails. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "tests/fake_cuda/machine.h"

#define RUNTIME(name, ...) \
    EXPORT CUresult name(__VA_ARGS__); \
    CUresult name(__VA_ARGS__)

/* For calls whose arguments do not matter here. */
#define SUCCEEDS(name) \
    RUNTIME(name, void) \
    { \
        return CUDA_SUCCESS; \
    }

#define STEP(call) \
    do { \
        CUresult result = (call); \
        if (result != CUDA_SUCCESS) \
            return last_error = result; \
    } while (0)

#define FINALLY(call) \
    STEP(call); \
    return CUDA_SUCCESS

static _Thread_local CUresult last_error;
static _Thread_local int current_ordinal;

/* ---- Errors ---- */

RUNTIME(cudaPeekAtLastError, void)
{
    return last_error;
}

RUNTIME(cudaGetLastError, void)
{
    CUresult error = last_error;
    last_error = CUDA_SUCCESS;
    return error;
}

/* ---- Devices ---- */

/* As in the runtime, a device's primary context is retained at its first use, and for good. */
static CUresult enter(void)
{
    static _Atomic CUcontext contexts[MAX_GPUS];
    CUcontext context = contexts[current_ordinal];
    STEP(cuInit(0));
    if (!context)
        STEP(cuDevicePrimaryCtxRetain(&context, current_ordinal));
    contexts[current_ordinal] = context;
    return cuCtxSetCurrent(context);
}

RUNTIME(cudaDriverGetVersion, int *version)
{
    return cuDriverGetVersion(version);
}

RUNTIME(cudaGetDeviceCount, int *count)
{
    STEP(cuInit(0));
    FINALLY(cuDeviceGetCount(count));
}

RUNTIME(cudaGetDevice, int *ordinal)
{
    *ordinal = current_ordinal;
    return CUDA_SUCCESS;
}

RUNTIME(cudaSetDevice, int ordinal)
{
    int count = 0;
    STEP(cudaGetDeviceCount(&count));
    STEP(ordinal >= 0 && ordinal < count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE);
    current_ordinal = ordinal;
    FINALLY(enter());
}

/* The start of CUDA 13's cudaDeviceProp. */
struct device_properties {
    char name[256];
    CUuuid uuid;
    char luid[12];
    size_t total_bytes, shared_bytes_per_block;
    int registers_per_block, warp_size;
    size_t pitch;
    int threads_per_block, block_limits[3], grid_limits[3];
    size_t constant_bytes;
    int major, minor;
    size_t texture_alignments[2];
    int sm_count, integrated, can_map_host_memory, texture_limits[39];
    size_t surface_alignment;
    int concurrent_kernels, has_ecc, pci_address[3], is_tcc, engine_count, unified_addressing;
    int bus_width, l2_bytes[2], threads_per_sm;
};

/* The runtime makes the older call, which for a MIG slice names the whole GPU. */
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device);

RUNTIME(cudaGetDeviceProperties, struct device_properties *out, int ordinal)
{
    *out = (struct device_properties){.shared_bytes_per_block = 48 * KIB,
                                      .warp_size = 32,
                                      .threads_per_block = 1024,
                                      .block_limits = {1024, 1024, 64},
                                      .grid_limits = {INT32_MAX, UINT16_MAX, UINT16_MAX},
                                      .threads_per_sm = 1024};
    STEP(cuInit(0));
    STEP(cuDeviceGetName(out->name, sizeof out->name, ordinal));
    STEP(cuDeviceGetUuid(&out->uuid, ordinal));
    STEP(cuDeviceTotalMem(&out->total_bytes, ordinal));
    STEP(cuDeviceGetAttribute(&out->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal));
    STEP(cuDeviceGetAttribute(&out->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal));
    FINALLY(
        cuDeviceGetAttribute(&out->sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal));
}

RUNTIME(cudaDeviceSynchronize, void)
{
    STEP(enter());
    FINALLY(cuCtxSynchronize());
}

static CUresult refuse(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* PyTorch insists on finding many that the fake driver lacks. */
RUNTIME(cudaGetDriverEntryPointByVersion, const char *name, void **out, unsigned version,
        unsigned long long flags, int *status)
{
    char newer[128];
    (void)version;
    (void)flags;
    (void)snprintf(newer, sizeof newer, "%s_v2", name);
    if (!(*out = dlsym(RTLD_DEFAULT, newer)) && !(*out = dlsym(RTLD_DEFAULT, name)))
        memcpy(out, &(CUresult(*)(void)){refuse}, sizeof *out);
    if (status)
        *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

/* ---- Memory ---- */

RUNTIME(cudaMemGetInfo, size_t *free_bytes, size_t *total_bytes)
{
    STEP(enter());
    FINALLY(cuMemGetInfo(free_bytes, total_bytes));
}

RUNTIME(cudaMalloc, CUdeviceptr *out, size_t size)
{
    STEP(enter());
    FINALLY(cuMemAlloc(out, size));
}

RUNTIME(cudaFree, CUdeviceptr address)
{
    STEP(cudaDeviceSynchronize());
    FINALLY(address ? cuMemFree(address) : CUDA_SUCCESS);
}

RUNTIME(cudaHostAlloc, void **out, size_t size, unsigned flags)
{
    STEP(enter());
    FINALLY(cuMemHostAlloc(out, size, flags));
}

RUNTIME(cudaFreeHost, void *pointer)
{
    STEP(cudaDeviceSynchronize());
    FINALLY(cuMemFreeHost(pointer));
}

struct pointer_attributes {
    enum { UNREGISTERED, ON_HOST, ON_DEVICE } type;
    int ordinal;
    CUdeviceptr device_address;
    void *host_address;
};

RUNTIME(cudaPointerGetAttributes, struct pointer_attributes *out, CUdeviceptr address)
{
    STEP(cuInit(0));
    *out = (struct pointer_attributes){ON_DEVICE, .device_address = address};
    if (cuPointerGetAttribute(&out->ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))
        *out = (struct pointer_attributes){UNREGISTERED};
    return CUDA_SUCCESS;
}

enum copy_kind { HOST_TO_DEVICE = 1, DEVICE_TO_HOST, DEVICE_TO_DEVICE };

RUNTIME(cudaMemcpyAsync, void *target, const void *source, size_t size, enum copy_kind kind,
        CUstream stream)
{
    CUdeviceptr to = (uintptr_t)target, from = (uintptr_t)source;
    STEP(enter());
    CUresult copied = CUDA_ERROR_NOT_SUPPORTED;
    if (kind == HOST_TO_DEVICE)
        copied = cuMemcpyHtoDAsync(to, source, size, stream);
    else if (kind == DEVICE_TO_HOST)
        copied = cuMemcpyDtoHAsync(target, from, size, stream);
    else if (kind == DEVICE_TO_DEVICE)
        copied = cuMemcpyDtoDAsync(to, from, size, stream);
    FINALLY(copied);
}

RUNTIME(cudaMemsetAsync, CUdeviceptr target, int value, size_t size, CUstream stream)
{
    STEP(enter());
    FINALLY(cuMemsetD8Async(target, (unsigned char)value, size, stream));
}

/* ---- Streams and kernels ---- */

RUNTIME(cudaStreamSynchronize, CUstream stream)
{
    STEP(enter());
    FINALLY(cuStreamSynchronize(stream));
}

RUNTIME(cudaDeviceGetStreamPriorityRange, int *least, int *greatest)
{
    *least = *greatest = 0;
    return CUDA_SUCCESS;
}

RUNTIME(cudaStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *out)
{
    (void)stream;
    *out = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

/* Its further outputs mean something only during a capture. */
RUNTIME(cudaStreamGetCaptureInfo, CUstream stream, CUstreamCaptureStatus *out)
{
    return cudaStreamIsCapturing(stream, out);
}

SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaLaunchKernelExC)
// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): nvcc's names for a
// launch
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaLaunchKernel)
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
