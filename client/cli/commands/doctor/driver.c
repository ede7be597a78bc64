#include "client/cli/commands/doctor/driver.h"

#include <string.h>

#include "client/cli/commands/doctor/parent_lease.h"
#include "client/cli/support/driver_child.h"
#include "common/cuda/driver.h"
#include "common/cuda/nvml.h"
#include "common/text.h"
#include "common/units.h"
#include "common/uuid.h"

/* A generous size for the CUDA context that this process needs before it can map anything. */
#define CONTEXT_BYTES (768 * MIB)

static gpupool_error *query_gpu(int ordinal, struct gpu_info *out)
{
    CUdevice device = 0;
    CUuuid uuid = {{0}};
    TRY(CUDA(cuDeviceGet, &device, ordinal));
    TRY(CUDA(cuDeviceGetUuid_v2, &uuid, device));
    format_uuid(out->digits, sizeof out->digits, "-", (const uint8_t *)uuid.bytes);
    return CUDA(cuDeviceGetAttribute, &out->compute_mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device);
}

static gpupool_error *query_gpus(struct driver_info *driver)
{
    int count = 0;
    TRY(cuda_load());
    TRY(CUDA(cuDriverGetVersion, &driver->cuda_version));
    TRY(CUDA(cuDeviceGetCount, &count));
    for (int ordinal = 0; ordinal < count && ordinal < MAX_GPUS; ordinal++)
        TRY(query_gpu(ordinal, &driver->gpus[driver->gpu_count++]));
    return NULL;
}

static void note_failure(struct driver_info *driver, gpupool_error *error)
{
    if (!error)
        return;
    text_copy(driver->failure, sizeof driver->failure, error->message);
    driver->is_absent = error_is(error, STATUS_NOT_FOUND);
    driver->gpu_count = 0;
    error_free(error);
}

static void query_driver(void *answer)
{
    struct driver_info *driver = answer;
    note_failure(driver, query_gpus(driver));
    nvml_open();
    nvml_driver_version(driver->version, sizeof driver->version);
    nvml_close();
}

void check_driver(struct findings *findings, struct driver_info *driver)
{
    note_failure(driver, ask_driver_in_child(query_driver, driver, sizeof *driver));
    if (driver->is_absent) {
        add_finding(findings, "driver", RESULT_SKIPPED, NULL, "%s", driver->failure);
        return;
    }
    if (*driver->failure) {
        add_finding(
            findings, "driver", RESULT_FAILED,
            "Get nvidia-smi to work here, with a driver for CUDA 12.0 or newer. After an upgrade "
            "of the driver, reboot. On a host with NVSwitches, start nvidia-fabricmanager.",
            "%s", driver->failure);
        return;
    }
    const char *separator = *driver->version ? ", " : "";
    const char *plural = driver->gpu_count == 1 ? "" : "s";
    add_finding(findings, "driver", RESULT_OK, NULL, "%s%sCUDA %d.%d, %zu GPU%s visible",
                driver->version, separator, driver->cuda_version / 1000,
                driver->cuda_version % 1000 / 10, driver->gpu_count, plural);
    if (!*driver->version)
        add_finding(findings, "driver", RESULT_WARNING,
                    "Install the driver's libnvidia-ml.so.1. For a container, add utility to "
                    "NVIDIA_DRIVER_CAPABILITIES.",
                    "NVML does not answer, so gpupool run cannot measure what a job uses");
}

static const struct gpu_info *find_gpu(const struct driver_info *driver, const char *uuid)
{
    const char *digits = strchr(uuid, '-');
    for (size_t i = 0; digits && i < driver->gpu_count; i++)
        if (strcasecmp(driver->gpus[i].digits, digits) == 0)
            return &driver->gpus[i];
    return NULL;
}

/* Gives whether a context is worth trying for. */
static bool check_compute_mode(struct findings *findings, const struct gpu_info *gpu)
{
    if (gpu->compute_mode == CU_COMPUTEMODE_DEFAULT)
        add_finding(findings, "compute mode", RESULT_OK, NULL, "Default");
    else if (gpu->compute_mode == CU_COMPUTEMODE_PROHIBITED)
        add_finding(findings, "compute mode", RESULT_FAILED, "Run nvidia-smi -c DEFAULT as root.",
                    "Prohibited, so no program can start to use the GPU");
    else
        add_finding(
            findings, "compute mode", RESULT_WARNING,
            "Run nvidia-smi -c DEFAULT as root, unless the daemon and its clients all use MPS.",
            "Exclusive_Process, so no program can use the GPU beside gpupoold");
    return gpu->compute_mode != CU_COMPUTEMODE_PROHIBITED;
}

bool check_gpu(struct findings *findings, const struct driver_info *driver, gpupool_client *client,
               const gpupool_device_info *device)
{
    const struct gpu_info *gpu = find_gpu(driver, device->properties->uuid);
    if (!gpu) {
        const char *remedy =
            "To map it, add it to CUDA_VISIBLE_DEVICES, or to the container's GPUs.";
        if (*driver->failure)
            remedy = "To map it, give this process the driver and the GPU: see the finding on the "
                     "driver, CUDA_VISIBLE_DEVICES, and a container's --gpus.";
        if (strstr(device->properties->uuid, SIMULATED_UUID_END))
            remedy = "It is simulated. To map it, use the export line in the daemon's log.";
        add_finding(findings, "mapping", RESULT_WARNING, remedy,
                    "this process does not see the GPU, so it can copy to it but not map it");
        return false;
    }
    if (!check_compute_mode(findings, gpu))
        return false;
    /* A check must not take what a job was promised, unless it is part of that job. */
    uint64_t promised =
        subtract_floor(device->stats->promised_bytes, parent_lease_room(client, device));
    uint64_t spare = subtract_floor(device->stats->device_free_bytes, promised);
    if (spare >= CONTEXT_BYTES)
        return true;
    /* The cache gives way to the daemon's own callers at once, but to CUDA's only afterwards. */
    if (spare + device->stats->cache_reserved_bytes >= CONTEXT_BYTES)
        add_finding(findings, "mapping", RESULT_WARNING,
                    "Raise gpupoold's --headroom, or start programs that use this GPU with gpupool "
                    "run, for which the cache gives way.",
                    "not tried, since the cache leaves %s free, which may not hold a CUDA context",
                    format_size(spare).text);
    else
        add_error_finding(
            findings, "mapping",
            error_new(STATUS_OUT_OF_MEMORY,
                      "not tried, since the %s that is free and promised to nobody may not "
                      "hold a CUDA context",
                      format_size(spare).text));
    return false;
}

static gpupool_error *copy_in_context(const gpupool_pointer_info *mapped, enum direction direction,
                                      void *bytes)
{
    if (direction == TO_GPU)
        TRY(CUDA(cuMemcpyHtoDAsync_v2, mapped->gpu_address, bytes, mapped->size_bytes, NULL));
    else
        TRY(CUDA(cuMemcpyDtoHAsync_v2, bytes, mapped->gpu_address, mapped->size_bytes, NULL));
    return CUDA(cuStreamSynchronize, NULL);
}

gpupool_error *copy_with_driver(const gpupool_pointer_info *mapped, enum direction direction,
                                void *bytes)
{
    CUdevice device = 0;
    CUcontext context = NULL;
    TRY(cuda_load());
    TRY(CUDA(cuDeviceGet, &device, mapped->cuda_ordinal));
    TRY(CUDA(cuDevicePrimaryCtxRetain, &context, device));
    gpupool_error *error = CUDA(cuCtxPushCurrent_v2, context);
    if (!error) {
        error = copy_in_context(mapped, direction, bytes);
        error = error_first(error, CUDA(cuCtxPopCurrent_v2, &context));
    }
    return error_first(error, CUDA(cuDevicePrimaryCtxRelease_v2, device));
}
