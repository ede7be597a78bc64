#include "server/backend/cuda/extents.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/cuda/mapping.h"
#include "common/limits.h"
#include "server/backend/memfd.h"

gpupool_error *gpu_reserve_addresses(struct backend *self, enum heap_kind heap, uint64_t size,
                                     uint64_t *out_base)
{
    struct gpu *gpu = gpu_of(self);
    CUdeviceptr base = 0;
    *out_base = 0;
    if (heap != HEAP_DEVICE) {
        INVARIANT(!gpu->granules[heap]);
        gpu->granules[heap] = calloc(size / self->granule_bytes, sizeof(struct granule));
        if (!gpu->granules[heap])
            return error_no_memory();
        return NULL;
    }
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemAddressReserve, &base, size, max_u64(self->granule_bytes, MAX_ALIGNMENT), 0, 0));
    *out_base = base;
    return NULL;
}

gpupool_error *gpu_free_addresses(struct backend *self, uint64_t base, uint64_t size)
{
    TRY(gpu_enter(self));
    return CUDA(cuMemAddressFree, base, size);
}

/* Outside the device heap, the handle is the memory's address. */
gpupool_error *gpu_create(struct backend *self, enum heap_kind heap, uint64_t size,
                          uint64_t *out_handle)
{
    unsigned long long handle = 0;
    TRY(gpu_enter(self));
    if (heap == HEAP_DEVICE) {
        TRY(CUDA(cuMemCreate, &handle, size, &gpu_of(self)->extent_kind, 0));
    } else if (heap == HEAP_MANAGED) {
        TRY(CUDA(cuMemAllocManaged, &handle, size, CU_MEM_ATTACH_GLOBAL));
    } else {
        void *pointer = NULL;
        unsigned flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        if (heap == HEAP_WRITE_COMBINED)
            flags |= CU_MEMHOSTALLOC_WRITECOMBINED;
        TRY(CUDA(cuMemHostAlloc, &pointer, size, flags));
        handle = (uintptr_t)pointer;
    }
    *out_handle = handle;
    return NULL;
}

/* A pinned extent that can be kept is a memfd, registered with the driver. */
static gpupool_error *pin_memfd(int descriptor, uint64_t size, uint64_t *out_address)
{
    TRY(memfd_map(descriptor, size, out_address));
    void *pointer = (void *)(uintptr_t)*out_address;
    gpupool_error *error = CUDA(cuMemHostRegister_v2, pointer, size,
                                CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (error)
        munmap(pointer, size);
    return error;
}

gpupool_error *gpu_import_extent(struct backend *self, enum heap_kind heap, uint64_t size,
                                 int descriptor, uint64_t *out_handle)
{
    INVARIANT(self->can_keep[heap]);
    CUmemGenericAllocationHandle handle = 0;
    TRY(gpu_enter(self));
    if (heap == HEAP_PINNED)
        return pin_memfd(descriptor, size, out_handle);
    TRY(cuda_import(descriptor, &handle));
    *out_handle = handle;
    return NULL;
}

/* An imported handle may not be exported again, so this is the only time to get its descriptor. */
gpupool_error *gpu_create_keepable(struct backend *self, enum heap_kind heap, uint64_t size,
                                   uint64_t *out_handle, int *out_descriptor)
{
    INVARIANT(self->can_keep[heap]);
    gpupool_error *error;
    if (heap == HEAP_PINNED) {
        TRY(memfd_create_sealed(size, out_descriptor));
        error = gpu_import_extent(self, heap, size, *out_descriptor, out_handle);
        if (error)
            close(*out_descriptor);
        return error;
    }
    TRY(gpu_create(self, heap, size, out_handle));
    error = CUDA(cuMemExportToShareableHandle, out_descriptor, *out_handle,
                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (error)
        return after_cleanup(error, gpu_release(self, heap, size, *out_handle));
    return NULL;
}

gpupool_error *gpu_release(struct backend *self, enum heap_kind heap, uint64_t size,
                           uint64_t handle)
{
    TRY(gpu_enter(self));
    if (heap == HEAP_DEVICE)
        return CUDA(cuMemRelease, handle);
    if (heap == HEAP_MANAGED)
        return CUDA(cuMemFree_v2, handle);
    if (self->can_keep[heap]) {
        TRY(CUDA(cuMemHostUnregister, (void *)(uintptr_t)handle));
        munmap((void *)(uintptr_t)handle, size);
        return NULL;
    }
    return CUDA(cuMemFreeHost, (void *)(uintptr_t)handle);
}

gpupool_error *gpu_unmap(struct backend *self, struct backend_interval where)
{
    if (where.heap != HEAP_DEVICE)
        return NULL;
    TRY(gpu_enter(self));
    return CUDA(cuMemUnmap, where.address, where.size);
}

static gpupool_error *note_granules(struct backend *self, struct backend_interval where,
                                    uint64_t address)
{
    CUdeviceptr gpu_address = 0;
    if (where.heap == HEAP_WRITE_COMBINED) {
        TRY(gpu_enter(self));
        TRY(CUDA(cuMemHostGetDevicePointer_v2, &gpu_address, (void *)(uintptr_t)address, 0));
    }
    struct granule *granules = gpu_of(self)->granules[where.heap];
    for (uint64_t at = 0; at < where.size; at += self->granule_bytes)
        granules[(where.address + at) / self->granule_bytes] =
            (struct granule){address + at, gpu_address ? gpu_address + at : 0};
    return NULL;
}

gpupool_error *gpu_map(struct backend *self, struct backend_interval where, uint64_t handle)
{
    INVARIANT(where.address % self->granule_bytes == 0 && where.size % self->granule_bytes == 0);
    struct gpu *gpu = gpu_of(self);
    if (where.heap != HEAP_DEVICE)
        return note_granules(self, where, handle);
    CUmemAccessDesc access = {gpu->extent_kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    TRY(gpu_enter(self));
    TRY(CUDA(cuMemMap, where.address, where.size, 0, handle, 0));
    gpupool_error *error = CUDA(cuMemSetAccess, where.address, where.size, &access, 1);
    if (error)
        return after_cleanup(error, gpu_unmap(self, where));
    return NULL;
}
