/* The fake libnvidia-ml.so.1. It ignores CUDA_VISIBLE_DEVICES, as the real one does. */
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop
#include <stdio.h>
#include <string.h>

#include "tests/fake_cuda/machine.h"

static _Atomic int open_count;

static nvmlReturn_t begin(const char *function)
{
    if (open_count == 0) {
        machine_report("violation: %s was called before nvmlInit_v2", function);
        return NVML_ERROR_UNINITIALIZED;
    }
    int code = faults_inject(function);
    if (code)
        return (nvmlReturn_t)code;
    if (machine_has_mode("nvml-refuses"))
        return NVML_ERROR_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

#define BEGIN() \
    nvmlReturn_t refusal = begin(__func__); \
    if (refusal) \
    return refusal

static const struct fake_gpu *gpu_of(nvmlDevice_t device)
{
    return (const struct fake_gpu *)device;
}

nvmlReturn_t nvmlInit_v2(void)
{
    if (machine_has_mode("no-nvml"))
        return NVML_ERROR_DRIVER_NOT_LOADED;
    open_count++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void)
{
    return open_count-- > 0 ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned int length)
{
    BEGIN();
    if ((unsigned)snprintf(version, length, "%s", machine_driver_version()) < length)
        return NVML_SUCCESS;
    return NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    BEGIN();
    for (int i = 0; i < machine_gpu_count(); i++) {
        if (strcmp(machine_gpu(i)->uuid_text, uuid) == 0) {
            *device = (nvmlDevice_t)machine_gpu(i);
            return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    BEGIN();
    const struct gpu_model *model = &gpu_of(device)->model;
    if (memory->version != nvmlMemory_v2) {
        machine_report("violation: %s was given the wrong struct version", __func__);
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    }
    if (model->is_mig)
        return NVML_ERROR_NO_PERMISSION;
    memory->reserved = model->driver_reserved_bytes;
    memory->total = model->total_bytes + memory->reserved;
    memory->free = usage_free_bytes((int)(gpu_of(device) - machine_gpu(0)));
    memory->used = model->total_bytes - memory->free;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetBAR1MemoryInfo(nvmlDevice_t device, nvmlBAR1Memory_t *window)
{
    BEGIN();
    uint64_t total = gpu_of(device)->model.bar1_bytes, used = 5 * MIB;
    *window = (nvmlBAR1Memory_t){.bar1Total = total, .bar1Free = total - used, .bar1Used = used};
    return NVML_SUCCESS;
}

struct listing {
    nvmlProcessInfo_t *infos;
    unsigned room, count;
};

static void list_process(int pid, uint64_t bytes, void *context)
{
    struct listing *listing = context;
    if (listing->count < listing->room)
        listing->infos[listing->count] = (nvmlProcessInfo_t){
            .pid = (unsigned)pid,
            .usedGpuMemory =
                machine_has_mode("no-process-sizes") ? (uint64_t)NVML_VALUE_NOT_AVAILABLE : bytes};
    listing->count++;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *infoCount,
                                                     nvmlProcessInfo_t *infos)
{
    BEGIN();
    struct listing listing = {infos, *infoCount, 0};
    usage_visit_processes((int)(gpu_of(device) - machine_gpu(0)), list_process, &listing);
    *infoCount = listing.count;
    return listing.count > listing.room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}
