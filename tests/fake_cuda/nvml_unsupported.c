/* Calls of NVML that PyTorch must find before it can word an out-of-memory error. */
#include <nvml.h>

#include "tests/fake_cuda/machine.h"

/* The suffix keeps the header's own prototypes out of the way. */
#define UNSUPPORTED(name) \
    EXPORT nvmlReturn_t name##_refusal(void) __asm__(#name); \
    nvmlReturn_t name##_refusal(void) \
    { \
        return NVML_ERROR_NOT_SUPPORTED; \
    }

UNSUPPORTED(nvmlDeviceGetHandleByPciBusId_v2)
UNSUPPORTED(nvmlDeviceGetComputeRunningProcesses)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)
