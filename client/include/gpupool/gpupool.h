/* libgpupool: leased GPU memory on any number of servers.
 *
 * Errors:  A call that can fail returns NULL, or an error that the caller frees. Outputs change
 *          only on success. The library never prints, exits or aborts.
 * Threads: Every call is safe from any thread, but a handle must not be used during or after the
 *          call that destroys it. In a forked child every call fails at once with GPUPOOL_FORKED.
 * Time:    Every call has a deadline. For a copy it measures lack of progress.
 * Structs: Set struct_size to the struct's size and leave the rest zero for the defaults. The
 *          library touches only that many bytes, so structs can grow at the end. */
#ifndef GPUPOOL_GPUPOOL_H
#define GPUPOOL_GPUPOOL_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUPOOL_VERSION "0.1.0"

#if defined(__GNUC__)
#define GPUPOOL_API __attribute__((visibility("default")))
#define GPUPOOL_MUST_USE __attribute__((warn_unused_result))
#else
#define GPUPOOL_API
#define GPUPOOL_MUST_USE
#endif
#define GPUPOOL_FALLIBLE GPUPOOL_API GPUPOOL_MUST_USE gpupool_error *

/* The version of the library that is loaded, which may be newer than GPUPOOL_VERSION. */
GPUPOOL_API const char *gpupool_version(void);

/* ---- Errors ---- */

/* Statuses are only ever appended, so expect ones that this header does not list. */
typedef int32_t gpupool_status;
enum {
    GPUPOOL_OK = 0,
    GPUPOOL_UNKNOWN = 1,             /* A newer server gave a reason that this library lacks. */
    GPUPOOL_INVALID_ARGUMENT = 2,    /* Nonsense, or past a limit of one request. */
    GPUPOOL_OUT_OF_RANGE = 3,        /* A range that leaves its allocation. */
    GPUPOOL_NOT_FOUND = 4,           /* No such device, allocation or name. */
    GPUPOOL_LEASE_LOST = 5,          /* The lease has ended, and its memory is gone. */
    GPUPOOL_OUT_OF_MEMORY = 6,       /* The device cannot hold the request now. */
    GPUPOOL_LIMIT_EXCEEDED = 7,      /* Too many leases, allocations or streams. */
    GPUPOOL_DEVICE_FAILED = 8,       /* See the device's unavailable_reason. */
    GPUPOOL_SHUTTING_DOWN = 9,       /* The server is stopping. */
    GPUPOOL_UNSUPPORTED = 10,        /* The server or the library is too old for this. */
    GPUPOOL_INTERNAL = 11,           /* A fault in gpupool or the driver. */
    GPUPOOL_OUT_OF_HOST_MEMORY = 12, /* malloc failed, here or in the server. */
    GPUPOOL_UNAVAILABLE = 13,        /* The server cannot be reached. */
    GPUPOOL_DEADLINE_EXCEEDED = 14,  /* The server did not answer in time. */
    GPUPOOL_PROTOCOL_ERROR = 15,     /* What answered is not a gpupool server. */
    GPUPOOL_CANCELLED = 16,          /* The call was given up before it finished. */
    GPUPOOL_FORKED = 17,             /* Called in the child of a process that had connected. */
    GPUPOOL_INVALID_POINTER = 18,    /* Not a live allocation of this client. */
    GPUPOOL_BUFFER_TOO_SMALL = 19,   /* The caller's buffer cannot hold the result. */
    GPUPOOL_NO_SUCH_HEAP = 20,       /* The device lacks that heap. */
    GPUPOOL_QUOTA_EXCEEDED = 21,     /* Over the tenant's quota or the lease's limit. */
    GPUPOOL_SEALED = 22,             /* The memory is sealed, and so read-only. */
    GPUPOOL_NOT_MAPPABLE = 23,       /* That memory cannot be mapped, or not from here. */
    GPUPOOL_WRONG_STATE = 24,        /* Not the name's writer, or a write is under way. */
    GPUPOOL_UNAUTHENTICATED = 25,    /* The server does not know the caller. */
    GPUPOOL_PERMISSION_DENIED = 26,  /* The caller's role does not allow it. */
    GPUPOOL_TLS_FAILED = 27,         /* No secure connection could be made. */
};

typedef struct gpupool_error gpupool_error;

/* NULL is GPUPOOL_OK, with an empty message. The message lives as long as the error. */
GPUPOOL_API gpupool_status gpupool_error_status(const gpupool_error *error);
GPUPOOL_API const char *gpupool_error_message(const gpupool_error *error);
GPUPOOL_API void gpupool_error_free(gpupool_error *error);
/* "OUT_OF_MEMORY" for GPUPOOL_OUT_OF_MEMORY, and so on: the wire's reason. Never NULL. */
GPUPOOL_API const char *gpupool_status_name(gpupool_status status);

/* ---- Clients ---- */

typedef struct gpupool_client gpupool_client;

typedef struct gpupool_options {
    size_t struct_size;
    uint64_t timeout_ms; /* Each call's deadline. Default: GPUPOOL_TIMEOUT, else 10 s. */
    /* Each default is the environment variable with that name, as in GPUPOOL_TOKEN_FILE. An
     * empty string turns that off. */
    const char *token; /* The tenant's secret. */
    const char *token_file;
    const char *tls_ca;   /* A PEM file of whom to trust. With it, TCP connections use TLS. */
    const char *tls_cert; /* PEM files that say who this client is. */
    const char *tls_key;
    const char *tls_server_name; /* What servers' certificates must name, if not their host. */
    uint64_t insecure;           /* Not 0: the token may go beyond loopback without TLS. */
} gpupool_options;

/* Makes a client for `servers`, a comma-separated list of unix:PATH, HOST:PORT and dns:NAME:PORT,
 * which stands for every address that the name has from time to time. NULL means GPUPOOL_SERVERS,
 * else the local daemon's default socket. Servers are first contacted when a call
 * needs them, and again whenever a connection breaks, so this fails only on bad settings. */
GPUPOOL_FALLIBLE gpupool_connect(const char *servers, const gpupool_options *options,
                                 gpupool_client **out);

/* Releases every lease, and destroys the client with all its handles and pointers. Takes NULL. */
GPUPOOL_API void gpupool_disconnect(gpupool_client *client);

/* How many servers the client has now, reached or not. It may wait for the first look-up of a dns:
 * entry, and one without addresses counts as one server. */
GPUPOOL_API size_t gpupool_server_count(const gpupool_client *client);

/* ---- Devices ----
 *
 * A device is an ordinal that spans all servers, is private to one client and never changes. A
 * server that cannot be reached takes one ordinal, with an unavailable_reason. Once it answers, its
 * first device has that ordinal and its further devices are appended. An address that was found
 * through dns: gets no ordinal until it answers. */

typedef int32_t gpupool_device_kind;
enum { GPUPOOL_DEVICE_UNKNOWN = 0, GPUPOOL_DEVICE_CPU = 1, GPUPOOL_DEVICE_CUDA = 2 };

/* A kind of memory, with its own pool and budget. Where a heap is asked for, 0 is the device heap.
 * The host device has that one alone. */
typedef uint64_t gpupool_heap;
enum {
    GPUPOOL_HEAP_DEVICE = 1,
    GPUPOOL_HEAP_PINNED = 2,         /* Cached host memory that the GPU reaches. */
    GPUPOOL_HEAP_WRITE_COMBINED = 3, /* Uncached host memory: slow to read. */
    GPUPOOL_HEAP_MANAGED = 4,        /* Unified memory. It also counts against the device. */
};

/* Figures that only a GPU has are 0 on the host device. */
typedef struct gpupool_device_properties {
    size_t struct_size;
    char server[320]; /* The address, as the client knows it. */
    char uuid[64];
    char name[256];
    char driver_version[96];
    char backend_runtime_version[32];
    char unavailable_reason[512]; /* Empty for a working device. */
    uint64_t shared_memory_per_block_bytes;
    uint64_t total_memory_bytes;
    uint32_t index; /* On its server. */
    gpupool_device_kind kind;
    int32_t sm_count;
    int32_t compute_capability_major;
    int32_t compute_capability_minor;
    int32_t warp_size;
    int32_t max_threads_per_block;
    uint32_t has_tensor_cores;
    uint32_t supports_fp16;
    uint32_t supports_bf16;
    uint32_t supports_fp8_e4m3;
    uint32_t prefix_continuation_bit_exact;
} gpupool_device_properties;

/* One snapshot, for all of the device's clients together. Its memory is the device heap's. */
typedef struct gpupool_memory_stats {
    size_t struct_size;
    int64_t sampled_at_ns;      /* Since the Unix epoch. */
    uint64_t device_free_bytes; /* What the driver has free; at most a second old. */
    uint64_t device_total_bytes;
    uint64_t active_bytes;    /* Live allocations, each rounded up to 256 bytes. */
    uint64_t requested_bytes; /* Live allocations, as asked for. */
    uint64_t reserved_bytes;  /* Physical memory that the daemon holds, live or cached. */
    uint64_t cached_bytes;    /* reserved_bytes - active_bytes. */
    uint64_t peak_active_bytes;
    uint64_t peak_reserved_bytes;
    uint64_t num_allocs;
    uint64_t num_frees;
    uint64_t num_oom;
    uint64_t wrapped_bytes;
    uint64_t wrapped_allocs;
    uint64_t available_bytes;     /* Free plus cached, less headroom; maybe in many pieces. */
    uint64_t largest_block_bytes; /* If nothing changes, an allocation up to this succeeds. */
    uint64_t extents_created;
    uint64_t pool_hits;
    uint64_t pool_misses;
    uint64_t host_to_device_transfers;
    uint64_t device_to_host_transfers;
    uint64_t total_transferred_bytes;
    uint64_t transfer_nanoseconds;
    uint64_t bar1_free_bytes;
    uint64_t live_leases;
    uint64_t leases_granted;
    uint64_t leases_expired;
    uint64_t orphaned_bytes; /* Active, and held by nothing but a mapping. */
    uint64_t largest_mappable_bytes;
    uint64_t promised_bytes;   /* What reservations have not drawn yet. */
    uint64_t reservable_bytes; /* The largest reservation that would be granted. */
    uint64_t num_quota_refusals;
    uint64_t allowance_bytes; /* What this client may still take, under its quota. */
} gpupool_memory_stats;

/* The same figures for one heap. One that the device lacks has all zero. */
typedef struct gpupool_heap_stats {
    size_t struct_size;
    gpupool_heap heap;
    uint64_t total_bytes; /* Its budget. */
    uint64_t active_bytes;
    uint64_t requested_bytes;
    uint64_t reserved_bytes;
    uint64_t cached_bytes;
    uint64_t peak_active_bytes;
    uint64_t peak_reserved_bytes;
    uint64_t num_allocs;
    uint64_t num_frees;
    uint64_t num_oom;
    uint64_t available_bytes;
    uint64_t largest_block_bytes;
    uint64_t extents_created;
    uint64_t pool_hits;
    uint64_t pool_misses;
    uint64_t orphaned_bytes;
    uint64_t largest_mappable_bytes;
} gpupool_heap_stats;

/* A snapshot as DotCompute's CudaMemoryStatisticsExtended. */
typedef struct gpupool_extended_stats {
    size_t struct_size;
    uint64_t TotalMemoryBytes;
    uint64_t UsedMemoryBytes;
    uint64_t PeakMemoryUsageBytes;
    uint64_t AvailableMemoryBytes;
    uint64_t PooledMemoryBytes;
    uint64_t PinnedMemoryBytes;
    uint64_t UnifiedMemoryBytes;
    uint64_t AllocationCount;
    uint64_t DeallocationCount;
    uint64_t PoolHits;
    uint64_t PoolMisses;
    uint64_t HostToDeviceTransfers;
    uint64_t DeviceToHostTransfers;
    uint64_t TotalTransferredBytes;
    double PoolEfficiency;
    double MemoryFragmentation;
    double AverageBandwidth; /* MB/s. */
    char LastUpdate[32];     /* RFC 3339. */
} gpupool_extended_stats;

/* A snapshot as AMD CAL's CALdevicestatus, in whole MiB. Older callers set struct_size to 16. */
typedef struct gpupool_cal_status {
    uint32_t struct_size;
    uint32_t availLocalRAM;
    uint32_t availUncachedRemoteRAM;
    uint32_t availCachedRemoteRAM;
    uint32_t availVisibleHeap;
    uint32_t availInvisibleHeap;
    uint32_t availDirectHeap;
    uint32_t availCoherentHeap;
    uint32_t availRemoteSharedHeap;
    uint32_t availCachedRemoteSharedHeap;
    uint32_t largestBlockVisibleHeap;
    uint32_t largestBlockInvisibleHeap;
    uint32_t largestBlockRemoteHeap;
    uint32_t largestBlockCachedRemoteHeap;
    uint32_t largestBlockDirectHeap;
    uint32_t largestBlockCoherentHeap;
    uint32_t largestBlockRemoteSharedHeap;
    uint32_t largestBlockCachedRemoteSharedHeap;
} gpupool_cal_status;

/* The number of ordinals. It first asks all servers at once, and appends any device that is new. */
GPUPOOL_FALLIBLE gpupool_device_count(gpupool_client *client, size_t *out);

/* The ordinal for a UUID or, if the client has one server, for that server's index. */
GPUPOOL_FALLIBLE gpupool_device_find(gpupool_client *client, const char *uuid_or_index,
                                     size_t *out);

/* Succeeds for an unavailable device too, with what is known of it and the reason. */
GPUPOOL_FALLIBLE gpupool_get_device_properties(gpupool_client *client, size_t device,
                                               gpupool_device_properties *out);

GPUPOOL_FALLIBLE gpupool_get_memory_stats(gpupool_client *client, size_t device,
                                          gpupool_memory_stats *out);

GPUPOOL_FALLIBLE gpupool_get_heap_stats(gpupool_client *client, size_t device, gpupool_heap heap,
                                        gpupool_heap_stats *out);
GPUPOOL_FALLIBLE gpupool_get_extended_stats(gpupool_client *client, size_t device,
                                            gpupool_extended_stats *out);
GPUPOOL_FALLIBLE gpupool_get_cal_status(gpupool_client *client, size_t device,
                                        gpupool_cal_status *out);

/* Has the daemon give the driver back all the cache that it can. The result may be NULL. */
GPUPOOL_FALLIBLE gpupool_trim(gpupool_client *client, size_t device, uint64_t *out_released_bytes);

/* Sets the peaks to the present figures, for all clients. */
GPUPOOL_FALLIBLE gpupool_reset_peak_stats(gpupool_client *client, size_t device);

/* Follows a device's counters. One thread at a time may use a watch. */
typedef struct gpupool_watch gpupool_watch;
GPUPOOL_FALLIBLE gpupool_watch_open(gpupool_client *client, size_t device, uint64_t min_interval_ms,
                                    gpupool_watch **out);

/* The first call gives the counters at once. Later ones give the latest after a change, skipping
 * any before it, or GPUPOOL_DEADLINE_EXCEEDED if nothing changes within `timeout_ms` (0: the
 * client's timeout). After any error the next call carries on, with a new stream if need be. */
GPUPOOL_FALLIBLE gpupool_watch_next(gpupool_watch *watch, uint64_t timeout_ms,
                                    gpupool_memory_stats *out);

/* Before the client is disconnected. Takes NULL. */
GPUPOOL_API void gpupool_watch_close(gpupool_watch *watch);

/* ---- Leases ---- */

typedef struct gpupool_lease gpupool_lease;

typedef struct gpupool_label {
    const char *key;
    const char *value;
} gpupool_label;

typedef struct gpupool_lease_options {
    size_t struct_size;
    uint64_t ttl_ms; /* From 1 s to 24 h. Default: GPUPOOL_TTL, else 15 s. */
    /* These override GPUPOOL_LABELS, which overrides the library's own host, pid and program. */
    const gpupool_label *labels;
    size_t label_count;
    uint64_t reserve_bytes; /* Kept free for this lease and its children. */
    uint64_t external;    /* Not 0: the reservation is for a program that allocates through CUDA. */
    uint64_t limit_bytes; /* The most that it and its children may hold. */
    /* A child draws on its parent's reservation and ends with it. Default, for a lease with no
     * reservation: the parent that GPUPOOL_LEASES gives for this device, if any. */
    uint64_t parent_lease_id;
    const char *tenant; /* For an admin: whose lease it is. */
} gpupool_lease_options;

/* Takes a lease on a device. The library renews it in the background until it is released. If the
 * process dies, the server frees the lease's memory when the TTL runs out. */
GPUPOOL_FALLIBLE gpupool_lease_acquire(gpupool_client *client, size_t device,
                                       const gpupool_lease_options *options, gpupool_lease **out);

/* Lets go of all that the lease holds. The handle and its pointers are destroyed whatever the
 * result: an error means that the server has not been told yet. Takes NULL. */
GPUPOOL_FALLIBLE gpupool_lease_release(gpupool_lease *lease);

/* The lease's id on its server, as `gpupool leases` prints it. */
GPUPOOL_API uint64_t gpupool_lease_id(const gpupool_lease *lease);

/* The ordinal of its device. */
GPUPOOL_API size_t gpupool_lease_device(const gpupool_lease *lease);

/* GPUPOOL_LEASE_LOST, with the cause, once the server has said that the lease ended. It makes no
 * call. A lost lease's pointers stay reserved, and fail likewise, until they are freed. */
GPUPOOL_FALLIBLE gpupool_lease_check(gpupool_lease *lease);

/* ---- Memory ----
 *
 * A device pointer is unique in this process and supports arithmetic, so any address inside an
 * allocation can start a copy. Touching it faults, as with a GPU's pointer, unless it is mapped.
 *
 * A mapped pointer is the memory itself: for the CPU on the host device and the pinned heap, and
 * otherwise in the GPU's primary context. It stays valid until it is freed, even if its lease is
 * lost or the daemon dies. Mapping needs a server on this host, and keeps one descriptor open.
 * Wait for your own GPU work before you ask the server to copy mapped memory. */

typedef struct gpupool_alloc_options {
    size_t struct_size;
    size_t alignment;  /* A power of two up to 2 MiB. Default and least: 256. */
    const char *label; /* UTF-8, at most 256 bytes. */
    gpupool_heap heap;
    const char *element_type; /* What it is an array of, such as "float"; like a label. */
    size_t element_size;      /* If set, it must divide the size. */
    uint64_t
        mappable; /* Not 0: a process on the server's host can map it. It takes whole granules. */
    uint64_t mapped; /* Not 0: it is mappable, and mapped into this process. */
} gpupool_alloc_options;

/* Allocates zeroed memory. A zero size gives NULL. */
GPUPOOL_FALLIBLE gpupool_alloc(gpupool_lease *lease, size_t size,
                               const gpupool_alloc_options *options, void **out);

/* Allocates `count` blocks, at most 4,096, in one call: all or none. `options` is for each. */
GPUPOOL_FALLIBLE gpupool_alloc_many(gpupool_lease *lease, const size_t *sizes, size_t count,
                                    const gpupool_alloc_options *options, void **out);

/* Frees an allocation by its first address; to be exact, it is one gpupool_decrement. NULL
 * succeeds; an unknown or interior pointer is GPUPOOL_INVALID_POINTER. After any other error the
 * pointer is gone all the same, and the library goes on telling the server. A free may reach the
 * server a few milliseconds late, but does so before this client's next call. */
GPUPOOL_FALLIBLE gpupool_free(gpupool_client *client, void *pointer);

/* Each range lies within one allocation, and may have any size. When a call returns, the bytes
 * have arrived. After a failure, the target range holds a mix of old and new bytes. */
GPUPOOL_FALLIBLE gpupool_write(gpupool_client *client, void *target, const void *source,
                               size_t size);
GPUPOOL_FALLIBLE gpupool_read(gpupool_client *client, void *target, const void *source,
                              size_t size);
GPUPOOL_FALLIBLE gpupool_fill(gpupool_client *client, void *target, uint8_t value, size_t size);
/* Device to device, without overlap. Between servers the bytes pass through this process. */
GPUPOOL_FALLIBLE gpupool_copy(gpupool_client *client, void *target, const void *source,
                              size_t size);

/* ---- Asynchronous, scattered copies ----
 *
 * Order:   On each server, one client's transfers take effect in the order of their submission, and
 *          a transfer's pieces in the order of its list. Nothing orders different servers, or a
 *          transfer and any other call.
 * Failure: A piece that is not within a live allocation fails the submission, and nothing moves.
 *          After a later failure or a cancel, each target holds a mix of old and new bytes. Later
 *          transfers run all the same.
 * Memory:  The list is copied. The host memory that it points to is the library's until the
 *          transfer has ended. */

typedef struct gpupool_transfer gpupool_transfer;

/* This struct never grows. An empty piece is skipped. */
typedef struct gpupool_piece {
    void *target;
    const void *source;
    size_t size;
} gpupool_piece;

/* They return at once. The pieces may lie on any devices and servers. */
GPUPOOL_FALLIBLE gpupool_write_async(gpupool_client *client, const gpupool_piece *pieces,
                                     size_t count, gpupool_transfer **out);
GPUPOOL_FALLIBLE gpupool_read_async(gpupool_client *client, const gpupool_piece *pieces,
                                    size_t count, gpupool_transfer **out);

/* Not 0 if it has ended, or does within the time. A time of 0 polls. */
GPUPOOL_API int gpupool_transfer_wait(gpupool_transfer *transfer, uint64_t timeout_ms);

/* For poll or an event loop: it is readable once the transfer has ended. It is the transfer's, so
 * neither read it nor close it. */
GPUPOOL_FALLIBLE gpupool_transfer_descriptor(gpupool_transfer *transfer, int *out);

/* Asks it to end soon, with GPUPOOL_CANCELLED unless it is done first. No byte lands after that
 * end. */
GPUPOOL_API void gpupool_transfer_cancel(gpupool_transfer *transfer);

/* Waits for its end, destroys it and gives its result. Every transfer needs this, even after
 * gpupool_disconnect, which cancels it. Takes NULL. */
GPUPOOL_FALLIBLE gpupool_transfer_finish(gpupool_transfer *transfer);

/* ---- Sharing ---- */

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

#define GPUPOOL_UNLIMITED UINT64_MAX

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
} gpupool_seal_options;

/* Publishes up to 4,096 of the writer's allocations. It waits for this process's work on the GPU,
 * and makes its mappings of them read-only. The writer goes on holding them. */
GPUPOOL_FALLIBLE gpupool_name_seal(gpupool_lease *lease, const char *name, void *const *pointers,
                                   size_t count, const gpupool_seal_options *options);

/* The writer gives up, so that a waiter can take over. For any other lease it does nothing. */
GPUPOOL_FALLIBLE gpupool_name_abandon(gpupool_lease *lease, const char *name);

/* Like unlink: holders keep their memory. `tenant` is NULL, unless an admin means another's name.
 */
GPUPOOL_FALLIBLE gpupool_name_delete(gpupool_client *client, size_t device, const char *name,
                                     const char *tenant);

/* ---- Tracking, as in Kokkos ----
 *
 * Every allocation has a count, which starts at 1 and lives in this process. These calls take any
 * address inside a block, not one past its end, and make no RPC until the count reaches zero. */

/* An array of `count` elements. A zero size gives NULL, and one that overflows an error. The label
 * and the type take the place of those in `options`. */
GPUPOOL_FALLIBLE gpupool_alloc_array(gpupool_lease *lease, const char *label,
                                     const char *element_type, size_t element_size, size_t count,
                                     const gpupool_alloc_options *options, void **out);

/* NULL succeeds. At zero the block is freed, as by gpupool_free. */
GPUPOOL_FALLIBLE gpupool_increment(gpupool_client *client, const void *pointer);
GPUPOOL_FALLIBLE gpupool_decrement(gpupool_client *client, const void *pointer);

/* 0 for an address that is not tracked. */
GPUPOOL_API size_t gpupool_count(gpupool_client *client, const void *pointer);

/* *size goes in as the buffer's size and comes out as the size needed, NUL included. A NULL buffer
 * asks for that size. 257 bytes are always enough. */
GPUPOOL_FALLIBLE gpupool_query_label(gpupool_client *client, const void *pointer, char *buffer,
                                     size_t *size);

/* A line for each of this client's blocks, in address order. */
GPUPOOL_FALLIBLE gpupool_print_memory_view(gpupool_client *client, FILE *stream);

/* ---- Lists ----
 *
 * A list calls `visit` on the caller's thread for each item. The item, and all that it points to,
 * is the library's and lasts for that visit. A visitor returns 0 to go on and anything else to
 * stop; it may call the library. */

/* A lease, and what it holds of one heap. */
typedef struct gpupool_holder_info {
    size_t struct_size;
    uint64_t lease_id;
    uint64_t active_bytes;
    const gpupool_label *labels;
    size_t label_count;
    const char *tenant;
} gpupool_holder_info;

/* One tenant on one device. */
typedef struct gpupool_tenant_info {
    size_t struct_size;
    const char *tenant;
    uint64_t used_bytes;  /* Allocated on any heap, or reserved. */
    uint64_t quota_bytes; /* GPUPOOL_UNLIMITED without a quota. */
    uint64_t live_leases;
    uint64_t num_quota_refusals;
} gpupool_tenant_info;

typedef struct gpupool_device_info {
    size_t struct_size;
    size_t device; /* The ordinal. */
    const gpupool_device_properties *properties;
    const gpupool_memory_stats *stats;
    const gpupool_extended_stats *extended;
    const gpupool_cal_status *cal;
    const gpupool_heap_stats *const *heaps; /* Those that it has. */
    size_t heap_count;
    const gpupool_holder_info *const *holders; /* The five biggest of the device heap. */
    size_t holder_count;
    const gpupool_tenant_info *const *tenants; /* For a user, its own alone. */
    size_t tenant_count;
} gpupool_device_info;

enum { GPUPOOL_ROLE_OBSERVER = 1, GPUPOOL_ROLE_USER = 2, GPUPOOL_ROLE_ADMIN = 3 };

typedef struct gpupool_server_info {
    size_t struct_size;
    const char *server;
    const gpupool_error *error; /* Why it gave no list; the rest is then empty. */
    const char *node_name;
    const char *server_version;
    uint64_t instance_id; /* Changes with every start of the daemon. */
    const gpupool_device_info *const *devices;
    size_t device_count;
    uint64_t local; /* Not 0: it is reached by a unix socket or loopback, so it is on this host. */
    const char *tenant; /* Whom it takes this client for. */
    uint64_t role;
} gpupool_server_info;

/* Asks all servers at once for their devices, and visits each server, reached or not. */
GPUPOOL_FALLIBLE gpupool_list_servers(gpupool_client *client,
                                      int (*visit)(const gpupool_server_info *, void *),
                                      void *context);

typedef struct gpupool_health_info {
    size_t struct_size;
    const char *server;
    const gpupool_error *error; /* Why it did not answer; the rest is then 0. */
    uint32_t ready;             /* It takes new work. */
    uint32_t live;              /* 0 when only a restart will cure it. */
} gpupool_health_info;

/* Asks all servers at once for their health, and visits each. */
GPUPOOL_FALLIBLE gpupool_list_health(gpupool_client *client,
                                     int (*visit)(const gpupool_health_info *, void *),
                                     void *context);

typedef struct gpupool_lease_info {
    size_t struct_size;
    uint64_t id;
    uint64_t ttl_ms;
    uint64_t expires_in_ms;
    int64_t created_at_ns; /* Since the Unix epoch. */
    const gpupool_label *labels;
    size_t label_count;
    uint64_t active_bytes;
    uint64_t requested_bytes;
    uint64_t allocation_count;
    const char *tenant;
    uint64_t reserve_bytes;
    uint64_t drawn_bytes; /* What the daemon holds under the reservation. */
    uint64_t external;
    uint64_t limit_bytes;
    uint64_t parent_lease_id;
} gpupool_lease_info;

/* The tenant's leases on a device, in id order. Here and below, an admin gets every tenant's. */
GPUPOOL_FALLIBLE gpupool_list_leases(gpupool_client *client, size_t device,
                                     int (*visit)(const gpupool_lease_info *, void *),
                                     void *context);

/* A process's mapping, known by the lease through which it was made. That may have ended. */
typedef struct gpupool_mapping_info {
    size_t struct_size;
    uint64_t allocation_id;
    uint64_t active_bytes;
    uint64_t lease_id;
    const gpupool_label *labels;
    size_t label_count;
} gpupool_mapping_info;

typedef struct gpupool_revocation_info {
    size_t struct_size;
    uint64_t held_bytes;   /* What the lease and its children held. */
    uint64_t mapped_bytes; /* What they still map, which no server can take back. */
    uint64_t mapping_count;
    const gpupool_mapping_info *const *mappings; /* As many as fit one reply. */
    size_t listed_mapping_count;
} gpupool_revocation_info;

/* For an admin: ends any lease on the device's server. `visit` is called once, and may be NULL. */
GPUPOOL_FALLIBLE gpupool_lease_revoke(gpupool_client *client, size_t device, uint64_t lease_id,
                                      int (*visit)(const gpupool_revocation_info *, void *),
                                      void *context);

typedef struct gpupool_allocation_info {
    size_t struct_size;
    uint64_t id;
    uint64_t size_bytes;
    uint64_t active_bytes;
    uint64_t alignment;
    const char *label;
    const uint64_t *lease_ids;
    size_t lease_count;
    gpupool_heap heap;
    const char *element_type;
    uint64_t element_size;
    const char *tenant;
    const char *name; /* The name that publishes it, or "". */
    uint32_t mappable;
    uint32_t wrapped;
    uint32_t sealed;
    uint32_t orphaned;
    uint64_t mapping_count;
    const gpupool_mapping_info *const *mappings; /* Up to 8 of them. */
    size_t listed_mapping_count;
} gpupool_allocation_info;

/* The allocations on a device, in id order: one lease's, or with 0 all. */
GPUPOOL_FALLIBLE gpupool_list_allocations(gpupool_client *client, size_t device, uint64_t lease_id,
                                          int (*visit)(const gpupool_allocation_info *, void *),
                                          void *context);

typedef struct gpupool_name_info {
    size_t struct_size;
    uint64_t id;
    const char *name;
    const char *tenant;
    uint32_t sealed; /* If not, it is being written. */
    uint32_t keep;
    uint64_t writer_lease_id;
    const gpupool_label *labels; /* The writer's. */
    size_t label_count;
    int64_t created_at_ns; /* Since the Unix epoch. */
    uint64_t size_bytes;
    uint64_t active_bytes;
    uint64_t allocation_count;
    uint64_t metadata_bytes;
    uint64_t holder_count;
    uint64_t linger_ms;
    uint64_t expires_in_ms; /* GPUPOOL_UNLIMITED unless it is lingering. */
} gpupool_name_info;

/* The names on a device, in id order. */
GPUPOOL_FALLIBLE gpupool_list_names(gpupool_client *client, size_t device,
                                    int (*visit)(const gpupool_name_info *, void *), void *context);

/* An extent of physical memory, which has no allocation_id, or a block that lies on extents. */
typedef struct gpupool_layout_info {
    size_t struct_size;
    uint64_t offset; /* In the heap's addresses. */
    uint64_t size_bytes;
    uint64_t allocation_id;
    uint64_t lease_id;
    const char *label;
} gpupool_layout_info;

/* A heap's extents and blocks, in address order. */
GPUPOOL_FALLIBLE gpupool_list_layout(gpupool_client *client, size_t device, gpupool_heap heap,
                                     int (*visit)(const gpupool_layout_info *, void *),
                                     void *context);

enum { GPUPOOL_EVENT_REFUSED = 1, GPUPOOL_EVENT_LEASE_LOST = 2 };

typedef struct gpupool_event_info {
    size_t struct_size;
    uint64_t id;
    int64_t time_ns; /* Since the Unix epoch. */
    uint64_t kind;
    const char *reason; /* A status's name. */
    const char *message;
    uint64_t lease_id;
    const gpupool_label *labels;
    size_t label_count;
    uint64_t size_bytes; /* What was asked for, or what the lost lease held. */
    gpupool_heap heap;
    const gpupool_holder_info *const *holders; /* The biggest of that heap at the time. */
    size_t holder_count;
    const char *tenant;
} gpupool_event_info;

/* A device's recent refusals and lost leases, oldest first. */
GPUPOOL_FALLIBLE gpupool_list_events(gpupool_client *client, size_t device,
                                     int (*visit)(const gpupool_event_info *, void *),
                                     void *context);

/* ---- Placement ---- */

typedef struct gpupool_fit_options {
    size_t struct_size;
    int32_t compute_capability_major; /* The least that will do. */
    int32_t compute_capability_minor;
    uint32_t needs_bf16;
    uint32_t needs_fp8;
    const char *name;   /* Part of the device's name, in any letter case. */
    const char *device; /* Only this one, as for gpupool_device_find. */
    const char *tenant; /* For an admin: whose quota counts, and whose the leases are. */
    size_t count;       /* How many devices, each with the whole size: all or none. Default: 1. */
    uint32_t same_host; /* Not 0: all on one server. */
    uint32_t local;     /* Not 0: only servers on this host. */
} gpupool_fit_options;

typedef struct gpupool_fit_info {
    size_t struct_size;
    const gpupool_server_info *server;
    const gpupool_device_info *device; /* NULL for a server that has an error. */
    uint64_t
        room_bytes; /* The most that the caller could reserve there; for an observer, anyone. */
} gpupool_fit_info;

/* Asks all servers at once. It visits the devices on which `size_bytes` could be reserved, the
 * tightest first, and then the servers that gave no answer. It visits no device that could not be
 * one of `count`. */
GPUPOOL_FALLIBLE gpupool_list_fits(gpupool_client *client, uint64_t size_bytes,
                                   const gpupool_fit_options *options,
                                   int (*visit)(const gpupool_fit_info *, void *), void *context);

/* Reserves `size_bytes` on each of the `count` tightest devices, and puts that many leases in
 * `out`. Where it loses a race it takes the next device. If they fit nowhere it holds nothing, and
 * fails with GPUPOOL_OUT_OF_MEMORY or GPUPOOL_QUOTA_EXCEEDED; if too few devices meet the
 * conditions or would hold it however empty, with GPUPOOL_NOT_FOUND. */
GPUPOOL_FALLIBLE gpupool_reserve(gpupool_client *client, uint64_t size_bytes,
                                 const gpupool_fit_options *options,
                                 const gpupool_lease_options *lease_options, gpupool_lease **out);

#ifdef __cplusplus
}
#endif

#endif
