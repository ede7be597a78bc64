#include "common/cuda/driver.h"

#include "common/base.h"

#define OLDEST_VERSION 12000

struct cuda_driver cuda;

/* The toolkit's stub leaves cuGetErrorName's output unwritten, so the names are kept here. Codes
 * are numbers because older headers lack some of the names. */
static const struct code {
    int number;
    enum status status;
    const char *text;
} codes[] = {
    {1, STATUS_INTERNAL, "INVALID_VALUE"},
    {2, STATUS_OUT_OF_MEMORY, "OUT_OF_MEMORY"},
    {3, STATUS_INTERNAL, "NOT_INITIALIZED"},
    {4, STATUS_DEVICE_FAILED, "DEINITIALIZED"},
    {34, STATUS_NOT_FOUND, "STUB_LIBRARY: this is the toolkit's stub, not a driver"},
    {46, STATUS_DEVICE_FAILED, "DEVICE_UNAVAILABLE: check the compute mode with nvidia-smi"},
    {100, STATUS_NOT_FOUND, "NO_DEVICE: no GPU is visible"},
    {101, STATUS_INTERNAL, "INVALID_DEVICE"},
    {201, STATUS_INTERNAL, "INVALID_CONTEXT"},
    {214, STATUS_DEVICE_FAILED, "ECC_UNCORRECTABLE"},
    {220, STATUS_UNKNOWN, "NVLINK_UNCORRECTABLE"},
    {226, STATUS_DEVICE_FAILED, "CONTAINED"},
    {304, STATUS_INTERNAL, "OPERATING_SYSTEM"},
    {400, STATUS_INTERNAL, "INVALID_HANDLE"},
    {700, STATUS_DEVICE_FAILED, "ILLEGAL_ADDRESS"},
    {702, STATUS_DEVICE_FAILED, "LAUNCH_TIMEOUT"},
    {709, STATUS_DEVICE_FAILED, "CONTEXT_IS_DESTROYED"},
    {710, STATUS_DEVICE_FAILED, "ASSERT"},
    {714, STATUS_DEVICE_FAILED, "HARDWARE_STACK_ERROR"},
    {715, STATUS_DEVICE_FAILED, "ILLEGAL_INSTRUCTION"},
    {716, STATUS_DEVICE_FAILED, "MISALIGNED_ADDRESS"},
    {717, STATUS_DEVICE_FAILED, "INVALID_ADDRESS_SPACE"},
    {718, STATUS_DEVICE_FAILED, "INVALID_PC"},
    {719, STATUS_DEVICE_FAILED, "LAUNCH_FAILED"},
    {721, STATUS_DEVICE_FAILED, "TENSOR_MEMORY_LEAK"},
    {800, STATUS_INTERNAL, "NOT_PERMITTED"},
    {801, STATUS_INTERNAL, "NOT_SUPPORTED"},
    {802, STATUS_UNAVAILABLE, "SYSTEM_NOT_READY: nvidia-fabricmanager is not running yet"},
    {803, STATUS_DEVICE_FAILED, "SYSTEM_DRIVER_MISMATCH: libcuda and the kernel module differ"},
    {804, STATUS_DEVICE_FAILED, "COMPAT_NOT_SUPPORTED_ON_DEVICE"},
    {810, STATUS_DEVICE_FAILED, "MPS_CLIENT_TERMINATED"},
    {900, STATUS_WRONG_STATE, "STREAM_CAPTURE_UNSUPPORTED: a CUDA graph is being captured"},
    {901, STATUS_WRONG_STATE, "STREAM_CAPTURE_INVALIDATED"},
    {902, STATUS_WRONG_STATE, "STREAM_CAPTURE_MERGE"},
    {903, STATUS_WRONG_STATE, "STREAM_CAPTURE_UNMATCHED"},
    {904, STATUS_WRONG_STATE, "STREAM_CAPTURE_UNJOINED"},
    {905, STATUS_WRONG_STATE, "STREAM_CAPTURE_ISOLATION"},
    {906, STATUS_WRONG_STATE, "STREAM_CAPTURE_IMPLICIT"},
    {907, STATUS_WRONG_STATE, "CAPTURED_EVENT"},
    {908, STATUS_WRONG_STATE, "STREAM_CAPTURE_WRONG_THREAD"},
    {911, STATUS_DEVICE_FAILED, "EXTERNAL_DEVICE"},
    {999, STATUS_UNKNOWN, "UNKNOWN"},
};

static _Atomic bool is_initialised;

/* A context that is lost cannot be waited for. */
static bool has_working_context(void)
{
    CUcontext context = NULL;
    return is_initialised && cuda.cuCtxGetCurrent(&context) == CUDA_SUCCESS && context &&
           cuda.cuCtxSynchronize() == CUDA_SUCCESS;
}

gpupool_error *cuda_error(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS)
        return NULL;
    struct code code = {(int)result, STATUS_UNKNOWN, "not known to gpupool"};
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        if (codes[i].number == code.number)
            code = codes[i];
    /* Such a code may or may not have ruined the context for good, so the context is tried. */
    if (code.status == STATUS_UNKNOWN) {
        bool has_survived = has_working_context();
        code.status = has_survived ? STATUS_INTERNAL : STATUS_DEVICE_FAILED;
    }
    return error_new(code.status, "%s failed with CUDA error %d (%s)", call, code.number,
                     code.text);
}

static gpupool_error *require_symbol(void *library, const char *name, void *slot)
{
    if (!library_find(library, name, slot))
        return error_new(STATUS_DEVICE_FAILED,
                         "the CUDA driver lacks %s; gpupool needs CUDA 12.0 or newer", name);
    return NULL;
}

gpupool_error *cuda_load(void)
{
    void *library = library_open("libcuda.so.1");
    if (!library)
        return error_new(STATUS_NOT_FOUND, "no CUDA driver: %s", dlerror());
#define FIND(name) TRY(require_symbol(library, #name, &cuda.name));
    CUDA_SYMBOLS(FIND)

    int version = 0;
    TRY(CUDA(cuInit, 0));
    is_initialised = true;
    TRY(CUDA(cuDriverGetVersion, &version));
    if (version < OLDEST_VERSION)
        return error_new(STATUS_DEVICE_FAILED,
                         "the driver supports CUDA %d.%d; gpupool needs 12.0 or newer",
                         version / 1000, version % 1000 / 10);
    return NULL;
}
