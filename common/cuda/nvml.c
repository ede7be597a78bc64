#include "common/cuda/nvml.h"

#include <nvml.h>

#include "common/cuda/symbols.h"

#define NVML_SYMBOLS(X) \
    X(nvmlInit_v2) \
    X(nvmlShutdown) \
    X(nvmlSystemGetDriverVersion) \
    X(nvmlDeviceGetHandleByUUID) \
    X(nvmlDeviceGetBAR1MemoryInfo) \
    X(nvmlDeviceGetMemoryInfo_v2)

static struct {
    NVML_SYMBOLS(SYMBOL_SLOT)
} nvml;

static unsigned open_count;
static bool is_working;

void nvml_open(void)
{
    if (open_count++)
        return;
    void *library = library_open("libnvidia-ml.so.1");
#define FIND(name) &&library_find(library, #name, &nvml.name)
    is_working = library NVML_SYMBOLS(FIND) && nvml.nvmlInit_v2() == NVML_SUCCESS;
}

void nvml_close(void)
{
    if (--open_count == 0 && is_working) {
        nvml.nvmlShutdown();
        is_working = false;
    }
}

void nvml_driver_version(char *out, size_t size)
{
    if (!is_working || nvml.nvmlSystemGetDriverVersion(out, (unsigned)size) != NVML_SUCCESS)
        out[0] = '\0';
}

/* By UUID, since NVML numbers the GPUs differently from CUDA. */
static nvmlReturn_t find_device(const char *uuid, nvmlDevice_t *out)
{
    return is_working ? nvml.nvmlDeviceGetHandleByUUID(uuid, out) : NVML_ERROR_UNINITIALIZED;
}

bool nvml_knows(const char *uuid)
{
    nvmlDevice_t device;
    return find_device(uuid, &device) == NVML_SUCCESS;
}

bool nvml_is_lost(const char *uuid)
{
    nvmlDevice_t device;
    nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
    nvmlReturn_t result = find_device(uuid, &device);
    if (result == NVML_SUCCESS)
        result = nvml.nvmlDeviceGetMemoryInfo_v2(device, &memory);
    return result == NVML_ERROR_GPU_IS_LOST || result == NVML_ERROR_RESET_REQUIRED;
}

uint64_t nvml_bar1_free_bytes(const char *uuid)
{
    nvmlDevice_t device;
    nvmlBAR1Memory_t window = {0};
    bool is_known = find_device(uuid, &device) == NVML_SUCCESS &&
                    nvml.nvmlDeviceGetBAR1MemoryInfo(device, &window) == NVML_SUCCESS;
    return is_known ? window.bar1Free : 0;
}
