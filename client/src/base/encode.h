/* The caller's arguments as the wire and the rest of the library take them. */
#pragma once

#include <gpupool/gpupool.h>

#include "common/limits.h"
#include "common/messages.h"

/* A heap that does not fit the wire's enum becomes one that every server refuses. */
static inline PbHeap encode_heap(gpupool_heap heap)
{
    return (PbHeap)min_u64(heap, INT32_MAX);
}

PbAllocationSpec encode_spec(size_t size, const gpupool_alloc_options *options);
/* The allocation that a spec has become, for a reply that gives only its id. */
PbAllocation allocation_from_spec(const PbAllocationSpec *spec, uint64_t id);

/* Anything past a century is a century. */
static inline uint64_t from_milliseconds(uint64_t milliseconds)
{
    return min_u64(milliseconds, 100 * MAX_TIMEOUT / MILLISECOND) * MILLISECOND;
}

/* For an option where 0 means the default, which is in nanoseconds. */
static inline uint64_t milliseconds_or(uint64_t milliseconds, uint64_t default_time)
{
    return milliseconds ? from_milliseconds(milliseconds) : default_time;
}
