#include "common/cuda/nvml.h"

#include <nvml.h>

#include "common/cuda/symbols.h"
#include "common/invariant.h"

#define NVML_SYMBOLS(X) \
    X(nvmlInit_v2) \
    X(nvmlShutdown) \
    X(nvmlSystemGetDriverVersion) \
    X(nvmlDeviceGetHandleByUUID) \
    X(nvmlDeviceGetBAR1MemoryInfo) \
    X(nvmlDeviceGetComputeRunningProcesses_v3) \
    X(nvmlDeviceGetMemoryInfo_v2)

static struct {
    NVML_SYMBOLS(SYMBOL_SLOT)
} nvml;

static unsigned open_count;
static bool is_working;

static bool load(void)
{
    void *library = library_open("libnvidia-ml.so.1");
    if (!library)
        return false;
#define FIND(name) \
    if (!library_find(library, #name, &nvml.name)) \
        return false;
    NVML_SYMBOLS(FIND)
    return nvml.nvmlInit_v2() == NVML_SUCCESS;
}

void nvml_open(void)
{
    open_count++;
    if (open_count == 1)
        is_working = load();
}

void nvml_close(void)
{
    SUBTRACT(open_count, 1);
    if (open_count == 0 && is_working) {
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
    if (!is_working)
        return NVML_ERROR_UNINITIALIZED;
    return nvml.nvmlDeviceGetHandleByUUID(uuid, out);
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

bool nvml_processes(const char *uuid, struct gpu_process out[MAX_GPU_PROCESSES], size_t *out_count)
{
    nvmlDevice_t device;
    nvmlProcessInfo_t found[MAX_GPU_PROCESSES];
    unsigned count = MAX_GPU_PROCESSES;
    if (find_device(uuid, &device) != NVML_SUCCESS ||
        nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, &count, found) != NVML_SUCCESS)
        return false;
    for (unsigned i = 0; i < count; i++) {
        if (found[i].usedGpuMemory == (unsigned long long)NVML_VALUE_NOT_AVAILABLE)
            return false;
        out[i] = (struct gpu_process){(pid_t)found[i].pid, found[i].usedGpuMemory};
    }
    *out_count = count;
    return true;
}
