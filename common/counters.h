/* Each counter, once. The wire, the C structs, the CLI and the metrics all expand these lists. */
#pragma once

#include <stdint.h>

/* One less than on the wire and in the public header, where 0 stands for the default. */
enum heap_kind { HEAP_DEVICE, HEAP_PINNED, HEAP_WRITE_COMBINED, HEAP_MANAGED, HEAP_COUNT };

static inline const char *heap_name(uint64_t heap)
{
    static const char *const names[] = {"device", "pinned", "write_combined", "managed"};
    return heap < HEAP_COUNT ? names[heap] : "unspecified";
}

/* X(name, kind, help). BYTES and ITEMS go up and down; the others only grow. */
enum counter_kind {
    COUNTER_BYTES,
    COUNTER_ITEMS,
    COUNTER_TOTAL,
    COUNTER_TOTAL_BYTES,
    COUNTER_NANOSECONDS
};

#define DRIVER_COUNTERS(X) \
    X(device_free_bytes, BYTES, "What the driver has free") \
    X(device_total_bytes, BYTES, "The device's size")

#define USAGE_COUNTERS(X) \
    X(active_bytes, BYTES, "Live allocations, as rounded") \
    X(requested_bytes, BYTES, "Live allocations, as asked for") \
    X(reserved_bytes, BYTES, "Physical memory held, live or cached") \
    X(cached_bytes, BYTES, "Physical memory held that is not live") \
    X(peak_active_bytes, BYTES, "The most that was live") \
    X(peak_reserved_bytes, BYTES, "The most that was held") \
    X(num_allocs, TOTAL, "Allocations made") \
    X(num_frees, TOTAL, "Allocations ended") \
    X(num_oom, TOTAL, "Requests refused for lack of memory")

#define WRAPPED_COUNTERS(X) \
    X(wrapped_bytes, BYTES, "Memory adopted from clients") \
    X(wrapped_allocs, ITEMS, "Blocks adopted from clients")

/* What each heap has. A device gives its device heap's as its own. */
#define POOL_COUNTERS(X) \
    USAGE_COUNTERS(X) \
    X(available_bytes, BYTES, "What could be had, in many pieces") \
    X(largest_block_bytes, BYTES, "What is sure to fit in one block") \
    X(extents_created, TOTAL, "Extents asked of the driver") \
    X(pool_hits, TOTAL, "Allocations that needed no driver call") \
    X(pool_misses, TOTAL, "Allocations that needed the driver") \
    X(orphaned_bytes, BYTES, "Live allocations that only a mapping holds") \
    X(largest_mappable_bytes, BYTES, "What is sure to fit in one mappable block")

#define ACTIVITY_COUNTERS(X) \
    WRAPPED_COUNTERS(X) \
    X(host_to_device_transfers, TOTAL, "Write calls") \
    X(device_to_host_transfers, TOTAL, "Read calls") \
    X(total_transferred_bytes, TOTAL_BYTES, "Bytes written and read") \
    X(transfer_nanoseconds, NANOSECONDS, "Time the device spent on those bytes") \
    X(bar1_free_bytes, BYTES, "What is free of the GPU's BAR1 window") \
    X(live_leases, ITEMS, "Leases now") \
    X(leases_granted, TOTAL, "Leases granted") \
    X(leases_expired, TOTAL, "Leases that were not renewed in time") \
    X(promised_bytes, BYTES, "What reservations have not drawn yet") \
    X(reservable_bytes, BYTES, "What one more reservation could take") \
    X(num_quota_refusals, TOTAL, "Requests refused at a quota or a lease's limit") \
    X(unheld_bytes, BYTES, "What names take that no lease holds") \
    X(evictable_bytes, BYTES, "What would give way to any request") \
    X(num_evictions, TOTAL, "Names that gave way") \
    X(evicted_bytes, TOTAL_BYTES, "What those names took") \
    X(measured_reserve_bytes, BYTES, "What the jobs that report their use have reserved") \
    X(measured_used_bytes, BYTES, "What those jobs use") \
    X(overrun_bytes, BYTES, "What they use beyond their reservations") \
    X(num_overruns, TOTAL, "Jobs that used more than they had reserved") \
    X(cache_bytes, BYTES, "The values in the cache") \
    X(cache_entries, ITEMS, "How many values the cache has") \
    X(cache_reserved_bytes, BYTES, "Of cached_bytes, what the cache holds") \
    X(cache_limit_bytes, BYTES, "The most that the cache may hold") \
    X(cache_hits, TOTAL, "Values that a get found in the cache") \
    X(cache_misses, TOTAL, "Values that a get did not find in the cache") \
    X(cache_lookup_hits, TOTAL, "Keys that a lookup found") \
    X(cache_lookup_misses, TOTAL, "Keys that a lookup did not find") \
    X(cache_puts, TOTAL, "Values put in the cache") \
    X(cache_failed_puts, TOTAL, "Values that found no room, or came in part") \
    X(cache_evictions, TOTAL, "Entries of the cache that gave way")

#define CLIKA_COUNTERS(X) DRIVER_COUNTERS(X) USAGE_COUNTERS(X) WRAPPED_COUNTERS(X)
#define DEVICE_COUNTERS(X) DRIVER_COUNTERS(X) POOL_COUNTERS(X) ACTIVITY_COUNTERS(X)
#define HEAP_COUNTERS(X) X(total_bytes, BYTES, "The heap's budget") POOL_COUNTERS(X)

#define COUNTER_MEMBER(name, kind, help) uint64_t name;

struct heap_counters {
    HEAP_COUNTERS(COUNTER_MEMBER)
};

struct activity {
    ACTIVITY_COUNTERS(COUNTER_MEMBER)
};

struct counters {
    DEVICE_COUNTERS(COUNTER_MEMBER)
    struct heap_counters heaps[HEAP_COUNT];
};

/* Copies one counter between two structs that the caller names `from` and `to`. */
#define COUNTER_COPY(name, kind, help) to->name = from->name;
