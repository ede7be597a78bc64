/* Each counter of a device, once. The wire, the C structs and the CLI all expand these lists. */
#pragma once

#include <stdint.h>

/* X(name, kind, help). BYTES and ITEMS go up and down; TOTAL only grows. */

/* clika_rt's 13, in its order. */
#define CLIKA_COUNTERS(X) \
    X(device_free_bytes, BYTES, "What the driver has free") \
    X(device_total_bytes, BYTES, "The device's size") \
    X(active_bytes, BYTES, "Live allocations, as rounded") \
    X(requested_bytes, BYTES, "Live allocations, as asked for") \
    X(reserved_bytes, BYTES, "Physical memory held, live or cached") \
    X(cached_bytes, BYTES, "Physical memory held that is not live") \
    X(peak_active_bytes, BYTES, "The most that was live") \
    X(peak_reserved_bytes, BYTES, "The most that was held") \
    X(num_allocs, TOTAL, "Allocations made") \
    X(num_frees, TOTAL, "Allocations ended") \
    X(num_oom, TOTAL, "Requests refused for lack of memory") \
    X(wrapped_bytes, BYTES, "Memory adopted from clients") \
    X(wrapped_allocs, ITEMS, "Blocks adopted from clients")

#define DEVICE_COUNTERS(X) \
    CLIKA_COUNTERS(X) \
    X(available_bytes, BYTES, "Free plus cached memory, less headroom") \
    X(largest_block_bytes, BYTES, "The largest allocation that is sure to succeed") \
    X(extents_created, TOTAL, "Pieces of physical memory asked of the driver")

enum counter_kind { COUNTER_BYTES, COUNTER_ITEMS, COUNTER_TOTAL };

#define COUNTER_MEMBER(name, kind, help) uint64_t name;
struct counters {
    DEVICE_COUNTERS(COUNTER_MEMBER)
};

/* Copies one counter between two structs that the caller names `from` and `to`. */
#define COUNTER_COPY(name, kind, help) to->name = from->name;
