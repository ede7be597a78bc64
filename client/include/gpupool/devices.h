/* Devices and their counters.
 *
 * A device is an ordinal that spans all servers, is private to one client and never changes. A
 * server that cannot be reached takes one ordinal, with an unavailable_reason. Once it answers, its
 * first device has that ordinal and its further devices are appended. An address that was found
 * through dns: gets no ordinal until it answers. */
#ifndef GPUPOOL_DEVICES_H
#define GPUPOOL_DEVICES_H

#include "client.h"

#ifdef __cplusplus
extern "C" {
#endif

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
    uint64_t available_bytes;     /* Free, cached or evictable, less headroom; maybe in pieces. */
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
    uint64_t unheld_bytes;    /* Active, in sealed names that no lease holds. */
    uint64_t evictable_bytes; /* Of those, what gives way. The figures of room count it as free. */
    uint64_t num_evictions;
    uint64_t evicted_bytes;
    uint64_t measured_reserve_bytes; /* What the jobs that report their use have reserved, */
    uint64_t measured_used_bytes;    /* what they use, */
    uint64_t overrun_bytes;          /* and how much of that is beyond their reservations. */
    uint64_t num_overruns;
    /* The cache. What it holds is part of cached_bytes, and all figures of room count it as free.
     */
    uint64_t cache_bytes;
    uint64_t cache_entries;
    uint64_t cache_reserved_bytes;
    uint64_t cache_limit_bytes;
    uint64_t cache_hits;
    uint64_t cache_misses;
    uint64_t cache_lookup_hits;
    uint64_t cache_lookup_misses;
    uint64_t cache_puts;
    uint64_t cache_failed_puts;
    uint64_t cache_evictions;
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

/* How the frequent calls and the copies reach a server. All others go through gRPC. */
typedef int32_t gpupool_transport;
enum {
    GPUPOOL_TRANSPORT_GRPC = 1,
    GPUPOOL_TRANSPORT_DIRECT = 2,        /* gpupool's own protocol, on a socket or over TLS. */
    GPUPOOL_TRANSPORT_SHARED_MEMORY = 3, /* The same, through memory that the daemon shares. */
};

/* The one that a call to this device's server would take now. It connects if it has to, and gives
 * GPUPOOL_TRANSPORT_GRPC if that fails. */
GPUPOOL_FALLIBLE gpupool_get_transport(gpupool_client *client, size_t device,
                                       gpupool_transport *out);

GPUPOOL_FALLIBLE gpupool_get_memory_stats(gpupool_client *client, size_t device,
                                          gpupool_memory_stats *out);

GPUPOOL_FALLIBLE gpupool_get_heap_stats(gpupool_client *client, size_t device, gpupool_heap heap,
                                        gpupool_heap_stats *out);
GPUPOOL_FALLIBLE gpupool_get_extended_stats(gpupool_client *client, size_t device,
                                            gpupool_extended_stats *out);
GPUPOOL_FALLIBLE gpupool_get_cal_status(gpupool_client *client, size_t device,
                                        gpupool_cal_status *out);

/* Has the daemon give the driver back all the cached memory that it can, apart from the cache's.
 * The result may be NULL. */
GPUPOOL_FALLIBLE gpupool_trim(gpupool_client *client, size_t device, uint64_t *out_released_bytes);

/* Sets the peaks to the present figures, for all clients. */
GPUPOOL_FALLIBLE gpupool_reset_peak_stats(gpupool_client *client, size_t device);

typedef struct gpupool_drain_info {
    size_t struct_size;
    uint64_t stopping; /* Not 0: the daemon empties its vault and exits. */
    /* What holds the drain up, or what a forced one discards. Evictable names do not count. */
    uint64_t lease_count;
    uint64_t name_count;
} gpupool_drain_info;

/* For an admin: has the device's whole server take no new memory for `duration_ms`, which is at
 * most a day. The daemon stops if this call finds it with nothing but evictable names, or if
 * `force` is not 0. To wait for that, call again before the time is up. A duration of 0 looks once
 * more, and ends the drain. */
GPUPOOL_FALLIBLE gpupool_drain(gpupool_client *client, size_t device, uint64_t duration_ms,
                               uint32_t force, gpupool_drain_info *out);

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

#ifdef __cplusplus
}
#endif

#endif
