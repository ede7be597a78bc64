#include "common/cuda/mapping.h"

#include "common/limits.h"

/* The addresses behind the memory stay unused, so one past its end is no other mapping's. */
static uint64_t reserved_bytes(const struct cuda_mapping *mapping)
{
    return mapping->size + MAX_ALIGNMENT;
}

gpupool_error *cuda_import(int descriptor, CUmemGenericAllocationHandle *out)
{
    return CUDA(cuMemImportFromShareableHandle, out, (void *)(uintptr_t)descriptor,
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

gpupool_error *cuda_grant(const struct cuda_mapping *mapping, int ordinal, bool is_writable)
{
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
                              CU_MEM_ACCESS_FLAGS_PROT_READ};
    if (is_writable)
        access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA(cuMemSetAccess, mapping->address, mapping->size, &access, 1);
}

gpupool_error *cuda_map(struct cuda_mapping *mapping, CUmemGenericAllocationHandle handle,
                        bool is_writable)
{
    TRY(CUDA(cuMemAddressReserve, &mapping->address, reserved_bytes(mapping), MAX_ALIGNMENT, 0, 0));
    gpupool_error *error = CUDA(cuMemMap, mapping->address, mapping->size, 0, handle, 0);
    if (error)
        return error_first(error,
                           CUDA(cuMemAddressFree, mapping->address, reserved_bytes(mapping)));
    error = cuda_grant(mapping, mapping->ordinal, is_writable);
    if (error)
        return error_first(error, cuda_unmap(mapping));
    return NULL;
}

gpupool_error *cuda_unmap(const struct cuda_mapping *mapping)
{
    TRY(CUDA(cuMemUnmap, mapping->address, mapping->size));
    return CUDA(cuMemAddressFree, mapping->address, reserved_bytes(mapping));
}
