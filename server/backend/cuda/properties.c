#include "server/backend/cuda/properties.h"

#include <stdio.h>

#include "common/cuda/nvml.h"

/* An attribute that older headers lack. */
#define MPS_ENABLED ((CUdevice_attribute)133)

/* No attribute tells, and the TU116 and TU117 chips have compute capability 7.5 without them. */
static bool has_tensor_cores(const char *name, int capability)
{
    static const char *const without[] = {"GTX 16", "MX450", "MX550",  " T400",  " T500",
                                          " T550",  " T600", " T1000", " T1200", " T2000"};
    for (size_t i = 0; capability == 75 && i < COUNT_OF(without); i++)
        if (strstr(name, without[i]))
            return false;
    return capability >= 70;
}

static gpupool_error *read_identity(CUdevice device, struct properties *out)
{
    CUuuid uuid = {{0}};
    int version = 0;
    TRY(CUDA(cuDeviceGetUuid_v2, &uuid, device));
    /* CUDA gives a MIG slice's UUID without saying that it is one. */
    format_uuid(out->uuid, sizeof out->uuid, "MIG-", (const uint8_t *)uuid.bytes);
    char as_gpu[sizeof out->uuid];
    format_uuid(as_gpu, sizeof as_gpu, "GPU-", (const uint8_t *)uuid.bytes);
    TRY(CUDA(cuDeviceGetName, out->name, sizeof out->name - 1, device));
    if (!strstr(out->name, " MIG ") && (nvml_knows(as_gpu) || !nvml_knows(out->uuid)))
        memcpy(out->uuid, as_gpu, sizeof as_gpu);

    TRY(CUDA(cuDriverGetVersion, &version));
    (void)snprintf(out->backend_runtime_version, sizeof out->backend_runtime_version, "%d.%d",
                   version / 1000, version % 1000 / 10);
    nvml_driver_version(out->driver_version, sizeof out->driver_version);
    return NULL;
}

/* Drivers older than CUDA 12.3 cannot tell, and get the benefit of the doubt. */
static bool may_have_mps(CUdevice device)
{
    int has_mps = 0;
    return cuda.cuDeviceGetAttribute(&has_mps, MPS_ENABLED, device) != CUDA_SUCCESS || has_mps;
}

gpupool_error *cuda_read_properties(CUdevice device, struct properties *out)
{
    int shared_bytes = 0, virtual_memory = 0, unified_addressing = 0, compute_mode = 0;
    const struct {
        CUdevice_attribute attribute;
        int *value;
    } attributes[] = {
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &out->sm_count},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &out->compute_capability_major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &out->compute_capability_minor},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, &out->warp_size},
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, &out->max_threads_per_block},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, &shared_bytes},
        {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, &virtual_memory},
        {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, &unified_addressing},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, &compute_mode},
    };
    size_t total_bytes = 0;

    TRY(read_identity(device, out));
    for (size_t i = 0; i < COUNT_OF(attributes); i++)
        TRY(CUDA(cuDeviceGetAttribute, attributes[i].value, attributes[i].attribute, device));
    TRY(CUDA(cuDeviceTotalMem_v2, &total_bytes, device));

    int capability = out->compute_capability_major * 10 + out->compute_capability_minor;
    out->total_memory_bytes = total_bytes;
    out->shared_memory_per_block_bytes = (uint64_t)shared_bytes;
    out->has_tensor_cores = has_tensor_cores(out->name, capability);
    out->supports_fp16 = capability >= 53;
    out->supports_bf16 = capability >= 80;
    out->supports_fp8_e4m3 = capability >= 89;

    if (!virtual_memory || !unified_addressing)
        return error_new(STATUS_DEVICE_FAILED, "the GPU lacks CUDA's virtual memory management");
    if (compute_mode == CU_COMPUTEMODE_PROHIBITED)
        return error_new(STATUS_DEVICE_FAILED,
                         "the GPU's compute mode is Prohibited; change it with nvidia-smi -c");
    if (compute_mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && !may_have_mps(device))
        return error_new(STATUS_DEVICE_FAILED,
                         "the GPU's compute mode is Exclusive_Process, so the daemon would keep "
                         "every other program off it; run nvidia-smi -c DEFAULT, or use MPS");
    return NULL;
}
