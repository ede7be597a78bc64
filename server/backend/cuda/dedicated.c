#include "server/backend/cuda/dedicated.h"

#include "common/cuda/mapping.h"
#include "server/backend/cuda/transfers.h"
#include "server/backend/memfd.h"

static struct cuda_mapping mapping_of(struct backend *self, struct backend_dedicated dedicated)
{
    return (struct cuda_mapping){dedicated.where.address, dedicated.where.size,
                                 gpu_of(self)->extent_kind.location.id};
}

/* Takes the handle. */
static gpupool_error *map_handle(struct backend *self, struct backend_dedicated *dedicated,
                                 CUmemGenericAllocationHandle handle)
{
    struct cuda_mapping mapping = mapping_of(self, *dedicated);
    gpupool_error *error = cuda_map(&mapping, handle, true);
    dedicated->where.address = mapping.address;
    dedicated->handle = handle;
    if (error)
        return after_cleanup(error, CUDA(cuMemRelease, handle));
    return NULL;
}

gpupool_error *gpu_create_dedicated(struct backend *self, struct backend_dedicated *dedicated)
{
    if (dedicated->where.heap != HEAP_DEVICE)
        return memfd_create_dedicated(self, dedicated);
    CUmemGenericAllocationHandle handle = 0;
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemCreate, &handle, dedicated->where.size, &gpu_of(self)->dedicated_kind, 0));
    TRY(map_handle(self, dedicated, handle));
    gpupool_error *error = gpu_fill(self, &dedicated->where, 1, 0);
    if (error)
        return after_cleanup(error, gpu_release_dedicated(self, *dedicated));
    return NULL;
}

/* The mapping is asked, since an imported handle may name its GPU by the exporter's ordinal. */
static gpupool_error *check_is_own(struct cuda_mapping mapping)
{
    int ordinal = -1;
    TRY(CUDA(cuPointerGetAttribute, &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
             mapping.address));
    if (ordinal != mapping.ordinal)
        return error_new(STATUS_INVALID_ARGUMENT, "the memory is not on this GPU");
    return NULL;
}

static gpupool_error *import_handle(struct backend *self, struct backend_dedicated *dedicated,
                                    int descriptor)
{
    CUmemGenericAllocationHandle handle = 0;
    TRY(cuda_import(descriptor, &handle));
    TRY(map_handle(self, dedicated, handle));
    gpupool_error *error = check_is_own(mapping_of(self, *dedicated));
    if (error)
        return after_cleanup(error, gpu_release_dedicated(self, *dedicated));
    return NULL;
}

gpupool_error *gpu_import_dedicated(struct backend *self, struct backend_dedicated *dedicated,
                                    int descriptor, uint64_t used_bytes)
{
    if (dedicated->where.heap != HEAP_DEVICE)
        return memfd_import_dedicated(self, dedicated, descriptor, used_bytes);
    TRY(gpu_enter(self));
    gpupool_error *error = import_handle(self, dedicated, descriptor);
    if (error_is(error, STATUS_INTERNAL))
        error->status = STATUS_INVALID_ARGUMENT;
    return error_wrap(error,
                      "cannot wrap the descriptor as a CUDA handle of %" PRIu64
                      " bytes (a memfd belongs on the pinned heap)",
                      dedicated->where.size);
}

gpupool_error *gpu_export_dedicated(struct backend *self, struct backend_dedicated dedicated,
                                    int *out)
{
    if (dedicated.where.heap != HEAP_DEVICE)
        return memfd_export_dedicated(self, dedicated, out);
    TRY(gpu_enter(self));
    return CUDA(cuMemExportToShareableHandle, out, dedicated.handle,
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

gpupool_error *gpu_release_dedicated(struct backend *self, struct backend_dedicated dedicated)
{
    if (dedicated.where.heap != HEAP_DEVICE)
        return memfd_release_dedicated(self, dedicated);
    struct cuda_mapping mapping = mapping_of(self, dedicated);
    TRY(gpu_enter(self));
    TRY(cuda_unmap(&mapping));
    return CUDA(cuMemRelease, dedicated.handle);
}
