#include "server/backend/cuda/keepable.h"

#include <unistd.h>

#include "common/cuda/mapping.h"
#include "server/backend/cuda/extents.h"
#include "server/backend/cuda/gpu.h"
#include "server/backend/cuda/transfers.h"

enum { PATTERN = 0xA5 };

/* Maps a granule, fills it or else reads its last byte, and releases its handle. */
static gpupool_error *use_and_release(struct backend *self, uint64_t handle, uint8_t *out_byte)
{
    struct cuda_mapping mapping = {0, self->granule_bytes, gpu_of(self)->extent_kind.location.id};
    gpupool_error *error = cuda_map(&mapping, handle, true);
    if (!error) {
        struct backend_interval all = {mapping.address, mapping.size, HEAP_DEVICE, false};
        struct backend_interval last = {all.address + all.size - 1, 1, HEAP_DEVICE, false};
        error = out_byte ? gpu_read(self, out_byte, &last, 1) : gpu_fill(self, &all, 1, PATTERN);
        error = after_cleanup(error, cuda_unmap(&mapping));
    }
    return after_cleanup(error, gpu_release(self, HEAP_DEVICE, mapping.size, handle));
}

/* In between, nothing but the descriptor keeps the memory. */
static gpupool_error *try_device_heap(struct backend *self)
{
    uint64_t handle = 0;
    int descriptor = -1;
    uint8_t found = 0;
    TRY(gpu_create_keepable(self, HEAP_DEVICE, self->granule_bytes, &handle, &descriptor));
    gpupool_error *error = use_and_release(self, handle, NULL);
    if (!error)
        error = gpu_import_extent(self, HEAP_DEVICE, self->granule_bytes, descriptor, &handle);
    if (!error)
        error = use_and_release(self, handle, &found);
    close(descriptor);
    if (!error && found != PATTERN)
        return error_new(STATUS_UNSUPPORTED, "memory that was exported came back changed");
    return error;
}

static gpupool_error *try_pinned_heap(struct backend *self)
{
    uint64_t handle = 0;
    int descriptor = -1;
    TRY(gpu_create_keepable(self, HEAP_PINNED, self->granule_bytes, &handle, &descriptor));
    close(descriptor);
    return gpu_release(self, HEAP_PINNED, self->granule_bytes, handle);
}

/* A GPU that is full, perhaps of what the vault keeps, has only its own word to go by. */
static gpupool_error *prove(struct backend *self, enum heap_kind heap,
                            gpupool_error *(*try_heap)(struct backend *self))
{
    if (!self->can_map[heap])
        return error_new(STATUS_UNSUPPORTED, "the driver cannot export its memory");
    self->can_keep[heap] = true;
    gpupool_error *error = try_heap(self);
    if (error && !error_is(error, STATUS_OUT_OF_MEMORY)) {
        self->can_keep[heap] = false;
        return error_wrap(error, "the driver cannot export and import its memory");
    }
    error_free(error);
    return NULL;
}

gpupool_error *gpu_make_keepable(struct backend *self)
{
    CUmemAllocationProp *kind = &gpu_of(self)->extent_kind;
    kind->requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    gpupool_error *error = prove(self, HEAP_DEVICE, try_device_heap);
    if (error) {
        kind->requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
        return error;
    }
    /* Without this, the pinned heap is like the managed one. */
    error_free(prove(self, HEAP_PINNED, try_pinned_heap));
    return NULL;
}
