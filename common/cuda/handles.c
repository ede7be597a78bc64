#include "common/cuda/handles.h"

#include "common/limits.h"

/* The addresses behind the memory stay unused, so one past its end is no other mapping's. */
static uint64_t reserved_bytes(const struct cuda_mapping *mapping)
{
    return mapping->size + MAX_ALIGNMENT;
}

gpupool_error *cuda_import(int descriptor, int ordinal, CUmemGenericAllocationHandle *out)
{
    CUmemAllocationProp kind = {0};
    TRY(CUDA(cuMemImportFromShareableHandle, out, (void *)(uintptr_t)descriptor,
             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    gpupool_error *error = CUDA(cuMemGetAllocationPropertiesFromHandle, &kind, *out);
    if (!error &&
        (kind.location.type != CU_MEM_LOCATION_TYPE_DEVICE || kind.location.id != ordinal))
        error = error_new(STATUS_INVALID_ARGUMENT, "the memory is not on this GPU");
    return error ? error_first(error, CUDA(cuMemRelease, *out)) : NULL;
}

gpupool_error *cuda_protect(const struct cuda_mapping *mapping, bool is_writable)
{
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = mapping->ordinal},
                              is_writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                          : CU_MEM_ACCESS_FLAGS_PROT_READ};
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
    error = cuda_protect(mapping, is_writable);
    return error ? error_first(error, cuda_unmap(mapping)) : NULL;
}

gpupool_error *cuda_unmap(const struct cuda_mapping *mapping)
{
    TRY(CUDA(cuMemUnmap, mapping->address, mapping->size));
    return CUDA(cuMemAddressFree, mapping->address, reserved_bytes(mapping));
}
