/* The CUDA driver, opened at run time so that one binary runs with or without a GPU. */
#pragma once

#include <cuda.h>

#include "common/cuda/symbols.h"
#include "common/error.h"

/* Exact exported names. A plain name whose _v2 is listed here resolves too, to an older ABI. */
#define CUDA_SYMBOLS(X) \
    X(cuInit) \
    X(cuDriverGetVersion) \
    X(cuDeviceGetCount) \
    X(cuDeviceGet) \
    X(cuDeviceGetName) \
    X(cuDeviceGetUuid_v2) \
    X(cuDeviceGetAttribute) \
    X(cuDeviceTotalMem_v2) \
    X(cuDeviceCanAccessPeer) \
    X(cuMemGetInfo_v2) \
    X(cuDevicePrimaryCtxRetain) \
    X(cuDevicePrimaryCtxRelease_v2) \
    X(cuDevicePrimaryCtxSetFlags_v2) \
    X(cuDevicePrimaryCtxGetState) \
    X(cuCtxGetCurrent) \
    X(cuCtxSetCurrent) \
    X(cuCtxPushCurrent_v2) \
    X(cuCtxPopCurrent_v2) \
    X(cuCtxSynchronize) \
    X(cuMemExportToShareableHandle) \
    X(cuMemImportFromShareableHandle) \
    X(cuPointerGetAttribute) \
    X(cuMemHostRegister_v2) \
    X(cuMemHostUnregister) \
    X(cuMemHostGetDevicePointer_v2) \
    X(cuMemAddressReserve) \
    X(cuMemAddressFree) \
    X(cuMemGetAllocationGranularity) \
    X(cuMemCreate) \
    X(cuMemRelease) \
    X(cuMemMap) \
    X(cuMemSetAccess) \
    X(cuMemUnmap) \
    X(cuMemHostAlloc) \
    X(cuMemFreeHost) \
    X(cuMemAllocManaged) \
    X(cuMemFree_v2) \
    X(cuMemcpyHtoDAsync_v2) \
    X(cuMemcpyDtoHAsync_v2) \
    X(cuMemcpyDtoDAsync_v2) \
    X(cuMemsetD8Async) \
    X(cuStreamCreate) \
    X(cuStreamDestroy_v2) \
    X(cuStreamSynchronize)

struct cuda_driver {
    CUDA_SYMBOLS(SYMBOL_SLOT)
};

/* Filled by cuda_load. */
extern struct cuda_driver cuda;

/* Opens the driver and calls cuInit. NOT_FOUND if there is no driver, only the toolkit's stub, or
 * no GPU. UNAVAILABLE if the driver is not ready yet, and DEVICE_FAILED if it cannot be used. */
gpupool_error *cuda_load(void);

/* NULL for success. A sticky code gives DEVICE_FAILED, and lack of memory OUT_OF_MEMORY. */
gpupool_error *cuda_error(CUresult result, const char *call);

#define CUDA(function, ...) cuda_error(cuda.function(__VA_ARGS__), #function)
