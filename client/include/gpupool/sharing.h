/* Holding, wrapping and naming memory. */
#ifndef GPUPOOL_SHARING_H
#define GPUPOOL_SHARING_H

#include "memory.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpupool_pointer_info {
    size_t struct_size;
    void *base; /* The allocation's first address. */
    uint64_t size_bytes;
    uint64_t allocation_id; /* What another client passes to gpupool_hold. */
    uint64_t lease_id;
    size_t device;
    gpupool_heap heap;
    void *host_address;   /* Where the CPU reaches `base`, or NULL. */
    uint64_t gpu_address; /* Where the GPU reaches it, or 0. */
    int32_t cuda_ordinal; /* That GPU in this process, or -1. */
    uint32_t mappable;
    uint32_t wrapped;
    uint32_t sealed;
} gpupool_pointer_info;

/* For any address inside a block. It makes no call. */
GPUPOOL_FALLIBLE gpupool_get_pointer_info(gpupool_client *client, const void *pointer,
                                          gpupool_pointer_info *out);

/* The ordinal by which CUDA in this process knows the GPU or MIG slice with a device's `uuid`. It
 * starts the driver, but makes no context. GPUPOOL_NOT_FOUND if this process cannot use it. */
GPUPOOL_FALLIBLE gpupool_cuda_ordinal(const char *uuid, int32_t *out);

typedef struct gpupool_hold_options {
    size_t struct_size;
    uint64_t mapped; /* Not 0: map it into this process. It must be mappable. */
} gpupool_hold_options;

/* Makes the lease one more holder of an allocation that its tenant has on its device. The memory
 * stays until every holder has freed it. If the lease has a pointer to it already, the result is
 * that pointer, with its count one higher. If no answer comes, the lease may be a holder all the
 * same: hold again, or release it. */
GPUPOOL_FALLIBLE gpupool_hold(gpupool_lease *lease, uint64_t allocation_id,
                              const gpupool_hold_options *options, void **out);

/* Adopts the caller's own memory, so that other clients can hold, read and write it. The server
 * must be on this host. On a GPU's device heap, the descriptor is from cuMemExportToShareableHandle
 * and `size` is the handle's. On its pinned heap and on the host device, it is a memfd that is
 * sealed against shrinking. The caller may close it afterwards. The result is not mapped, and
 * freeing it leaves the memory's contents alone. */
GPUPOOL_FALLIBLE gpupool_wrap(gpupool_lease *lease, int descriptor, size_t size,
                              const gpupool_alloc_options *options, void **out);

/* ---- Names ----
 *
 * A name publishes read-only allocations and metadata within one tenant and one device, and keeps
 * them while their users come and go. */

/* What opening does unless the name is sealed. */
enum {
    GPUPOOL_OPEN_FAIL = 1,   /* The default: GPUPOOL_NOT_FOUND. */
    GPUPOOL_OPEN_WAIT = 2,   /* Waits until someone has sealed it. */
    GPUPOOL_OPEN_CREATE = 3, /* Becomes its writer if it has none, and otherwise waits. */
};

typedef struct gpupool_open_options {
    size_t struct_size;
    uint64_t mode;
    uint64_t mapped;  /* Not 0: map its allocations, read-only. They must be mappable. */
    uint64_t wait_ms; /* Then GPUPOOL_DEADLINE_EXCEEDED. Default: the client's timeout. */
} gpupool_open_options;

typedef struct gpupool_contents {
    size_t struct_size;
    uint64_t writer; /* Not 0: the caller is to allocate, write and seal. The rest is empty. */
    void *const *pointers; /* Each as from gpupool_hold. */
    const size_t *sizes;
    size_t count;
    const void *metadata;
    size_t metadata_size;
} gpupool_contents;

/* The writer is a lease, so threads that race to create a name need a lease each. If the writer's
 * lease ends before the seal, a waiter takes over from nothing. If no answer comes, the lease may
 * be the writer or a holder all the same: open again, or release it. */
GPUPOOL_FALLIBLE gpupool_name_open(gpupool_lease *lease, const char *name,
                                   const gpupool_open_options *options, gpupool_contents **out);

/* Frees the struct, not the pointers in it. Takes NULL. */
GPUPOOL_API void gpupool_contents_free(gpupool_contents *contents);

typedef struct gpupool_seal_options {
    size_t struct_size;
    const void *metadata; /* At most 2 MiB. */
    size_t metadata_size;
    uint64_t linger_ms; /* How long it stays after its last holder has gone. Default: 1 h. */
    uint64_t keep;      /* Not 0: it stays until it is deleted. */
    /* Not 0: while nobody holds or maps it, it is deleted for any allocation or reservation that
     * needs its room, the longest unused first. */
    uint64_t evictable;
} gpupool_seal_options;

/* Publishes up to 4,096 of the writer's allocations. It waits for this process's work on the GPU,
 * and makes its mappings of them read-only. The writer goes on holding them. If no answer
 * comes, they stay read-only and count as sealed: seal again, or free them. */
GPUPOOL_FALLIBLE gpupool_name_seal(gpupool_lease *lease, const char *name, void *const *pointers,
                                   size_t count, const gpupool_seal_options *options);

/* The writer gives up, so that a waiter can take over. For any other lease it does nothing. */
GPUPOOL_FALLIBLE gpupool_name_abandon(gpupool_lease *lease, const char *name);

/* Like unlink: holders keep their memory. `tenant` is NULL, unless an admin means another's. */
GPUPOOL_FALLIBLE gpupool_name_delete(gpupool_client *client, size_t device, const char *name,
                                     const char *tenant);

/* The same, but GPUPOOL_WRONG_STATE if the name is being written, held or mapped. */
GPUPOOL_FALLIBLE gpupool_name_delete_unused(gpupool_client *client, size_t device, const char *name,
                                            const char *tenant);

#ifdef __cplusplus
}
#endif

#endif
