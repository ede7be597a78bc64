/* A GPU's slabs: exportable handles on the device heap, and memfds on the pinned one. Pinning is
 * per process, so it is the process that maps a memfd that registers it with the driver. */
#include "common/cuda/handles.h"
#include "server/backend/cuda_gpu.h"
#include "server/backend/memfd.h"

static struct cuda_mapping mapping_of(struct backend *self, struct backend_slab slab)
{
    return (struct cuda_mapping){slab.where.address, slab.where.size,
                                 gpu_of(self)->memory_kind.location.id};
}

/* Takes the handle. */
static gpupool_error *adopt(struct backend *self, struct backend_slab *slab,
                            CUmemGenericAllocationHandle handle)
{
    struct cuda_mapping mapping = mapping_of(self, *slab);
    gpupool_error *error = cuda_map(&mapping, handle, true);
    slab->where.address = mapping.address;
    slab->handle = handle;
    return error ? after_cleanup(error, CUDA(cuMemRelease, handle)) : NULL;
}

gpupool_error *gpu_create_slab(struct backend *self, struct backend_slab *slab)
{
    if (slab->where.heap != HEAP_DEVICE)
        return memfd_create_slab(self, slab);
    CUmemGenericAllocationHandle handle = 0;
    CUmemAllocationProp kind = gpu_of(self)->memory_kind;
    kind.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemCreate, &handle, slab->where.size, &kind, 0));
    TRY(adopt(self, slab, handle));
    gpupool_error *error = gpu_fill(self, &slab->where, 1, 0);
    return error ? after_cleanup(error, gpu_release_slab(self, *slab)) : NULL;
}

gpupool_error *gpu_import_slab(struct backend *self, struct backend_slab *slab, int descriptor,
                               uint64_t used_bytes)
{
    if (slab->where.heap != HEAP_DEVICE)
        return memfd_import_slab(self, slab, descriptor, used_bytes);
    CUmemGenericAllocationHandle handle = 0;
    TRY(gpu_enter(self));
    gpupool_error *error = cuda_import(descriptor, mapping_of(self, *slab).ordinal, &handle);
    if (!error)
        error = adopt(self, slab, handle);
    if (error_is(error, STATUS_INTERNAL))
        error->status = STATUS_INVALID_ARGUMENT;
    return error_wrap(error,
                      "cannot wrap the descriptor as a CUDA handle of %" PRIu64
                      " bytes (a memfd belongs on the pinned heap)",
                      slab->where.size);
}

gpupool_error *gpu_export_slab(struct backend *self, struct backend_slab slab, int *out)
{
    if (slab.where.heap != HEAP_DEVICE)
        return memfd_export_slab(self, slab, out);
    TRY(gpu_enter(self));
    return CUDA(cuMemExportToShareableHandle, out, slab.handle,
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

gpupool_error *gpu_release_slab(struct backend *self, struct backend_slab slab)
{
    if (slab.where.heap != HEAP_DEVICE)
        return memfd_release_slab(self, slab);
    struct cuda_mapping mapping = mapping_of(self, slab);
    TRY(gpu_enter(self));
    TRY(cuda_unmap(&mapping));
    return CUDA(cuMemRelease, slab.handle);
}
