/* A backend is one device's driver. Its addresses are ones that it reserved for a pool, or those of
 * dedicated memory. Every operation has finished when it returns. Those that move bytes may overlap
 * with any other; the rest are called by one thread at a time.
 *
 * An error with the status DEVICE_FAILED means that the device is lost for good. */
#pragma once

#include "common/counters.h"
#include "common/error.h"
#include "common/iov_reader.h"
#include "common/limits.h"
#include "common/properties.h"
#include "common/uuid.h"

enum { MAX_DEVICES = 64 };

/* How many threads may be inside one backend at a time. */
enum { BACKEND_THREADS = 3 };

/* How many buffers of PIECE_BYTES a backend's staging has. */
enum { STAGING_BUFFERS = 16 };

enum device_kind { DEVICE_KIND_UNKNOWN, DEVICE_KIND_CPU, DEVICE_KIND_CUDA };

#define TEXT_MEMBER(name, bytes) char name[bytes];
#define NUMBER_MEMBER(name, type) type name;
#define FLAG_MEMBER(name) bool name;
struct properties {
    enum device_kind kind;
    TEXT_PROPERTIES(TEXT_MEMBER)
    NUMBER_PROPERTIES(NUMBER_MEMBER)
    FLAG_PROPERTIES(FLAG_MEMBER)
};

/* Adjacent addresses of the backend's. */
struct backend_interval {
    uint64_t address, size;
    enum heap_kind heap;
    bool is_dedicated;
};

/* One allocation's own memory, which another process can map or has given. */
struct backend_dedicated {
    struct backend_interval where;
    uint64_t handle;
    bool is_wrapped;
};

enum { MAX_OTHER_PROCESSES = 5 };

/* The other processes that use the most of a GPU, the biggest first. */
struct other_processes {
    size_t count;
    struct other_process {
        uint32_t pid;
        char name[64]; /* Fit to print. */
        uint64_t used_bytes;
    } items[MAX_OTHER_PROCESSES];
};

struct sample {
    uint64_t free_bytes;
    uint64_t bar1_free_bytes; /* 0 where it is unknown. */
    struct other_processes other_processes;
};

struct backend;

struct backend_ops {
    /* Addresses for one pool. The device heap may have many pools, and the others have one each. */
    gpupool_error *(*reserve_addresses)(struct backend *self, enum heap_kind heap, uint64_t size,
                                        uint64_t *out_base);
    /* Those of a pool of the device heap, in which nothing is mapped. */
    gpupool_error *(*free_addresses)(struct backend *self, uint64_t base, uint64_t size);
    gpupool_error *(*sample)(struct backend *self, struct sample *out);

    /* These four act on one extent of a pool. */
    gpupool_error *(*create)(struct backend *self, enum heap_kind heap, uint64_t size,
                             uint64_t *out_handle);
    gpupool_error *(*release)(struct backend *self, enum heap_kind heap, uint64_t size,
                              uint64_t handle);
    gpupool_error *(*map)(struct backend *self, struct backend_interval where, uint64_t handle);
    /* Only memory that is all zero, or that will be released, is unmapped. */
    gpupool_error *(*unmap)(struct backend *self, struct backend_interval where);

    /* The caller fills in the heap and the size, in whole granules. New memory is all zero. An
     * import leaves the descriptor open, and only its first `used_bytes` will be touched. */
    gpupool_error *(*create_dedicated)(struct backend *self, struct backend_dedicated *dedicated);
    gpupool_error *(*import_dedicated)(struct backend *self, struct backend_dedicated *dedicated,
                                       int descriptor, uint64_t used_bytes);
    /* A new descriptor for one that was created. */
    gpupool_error *(*export_dedicated)(struct backend *self, struct backend_dedicated dedicated,
                                       int *out);
    gpupool_error *(*release_dedicated)(struct backend *self, struct backend_dedicated dedicated);

    /* From here on, memory is made so that a descriptor can keep it beyond this process. It tries
     * that out, and sets can_keep. It comes before all other operations, or never. */
    gpupool_error *(*make_keepable)(struct backend *self);
    /* Host memory is kept a pool at a time. This puts the addresses of a pool, in which nothing is
     * mapped yet, on a memfd: the given one, or for -1 a new one. A pool of another size finds the
     * same memory around its middle. */
    gpupool_error *(*back_addresses)(struct backend *self, uint64_t base, uint64_t size,
                                     int *descriptor);
    /* A GPU's is kept an extent at a time, and these take the place of `create`. */
    gpupool_error *(*create_keepable)(struct backend *self, enum heap_kind heap, uint64_t size,
                                      uint64_t *out_handle, int *out_descriptor);
    gpupool_error *(*import_extent)(struct backend *self, enum heap_kind heap, uint64_t size,
                                    int descriptor, uint64_t *out_handle);

    /* For write and read the intervals total at most PIECE_BYTES. */
    gpupool_error *(*write)(struct backend *self, const struct backend_interval *targets,
                            size_t count, struct iov_reader *source);
    gpupool_error *(*read)(struct backend *self, void *target,
                           const struct backend_interval *sources, size_t count);
    gpupool_error *(*fill)(struct backend *self, const struct backend_interval *targets,
                           size_t count, uint8_t value);
    gpupool_error *(*copy)(struct backend *self, struct backend_interval target,
                           struct backend_interval source);

    /* Extents and addresses that a failure has left behind stay until the process ends. */
    void (*close)(struct backend *self);
};

/* If the properties have an unavailable_reason, only `close` may be called. */
struct backend {
    const struct backend_ops *ops;
    struct properties properties;
    uint64_t granule_bytes;
    uint64_t slack_bytes; /* How much of what it calls free it may refuse. */
    bool has_heap[HEAP_COUNT], can_map[HEAP_COUNT], can_keep[HEAP_COUNT];
    bool creates_zeroed; /* Otherwise a new extent must be cleared. */
    bool is_host_memory; /* Its addresses are this process's own, so any thread can copy there. */
    /* Pinned memory, or NULL. A write from it or a read into it takes no copy by the CPU. */
    char *staging;
};

static inline bool backend_is_in_staging(const struct backend *backend, const void *bytes)
{
    return backend->staging &&
           (uintptr_t)bytes - (uintptr_t)backend->staging < STAGING_BUFFERS * PIECE_BYTES;
}

/* Whether dedicated memory on that heap is a memfd, and not the GPU driver's. */
static inline bool backend_uses_memfd(const struct backend *backend, enum heap_kind heap)
{
    return heap != HEAP_DEVICE || backend->properties.kind == DEVICE_KIND_CPU;
}

/* `identity` is what the UUID derives from. */
gpupool_error *host_backend_open(uint64_t size_bytes, const char *identity, struct backend **out);

/* Half of RAM, or of the cgroup's limit. */
uint64_t host_backend_default_bytes(void);

/* One backend for each GPU. NOT_FOUND if there is no driver or no GPU. UNAVAILABLE if the
 * driver is not ready yet. One that is present but failing gives one unavailable device. */
gpupool_error *cuda_backends_open(struct backend *out[MAX_DEVICES], size_t *out_count);
