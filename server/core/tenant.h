/* A tenant, as the books of all devices know it. It lasts until the daemon ends, even once the
 * config no longer has it, since its memory may. */
#pragma once

#include <stdatomic.h>

#include "common/error.h"
#include "common/limits.h"
#include "server/core/requests.h"

#define NO_QUOTA UINT64_MAX

struct tenant {
    char name[MAX_TENANT_NAME_BYTES + 1];
    struct tenant *_Atomic next; /* The list only grows, so it can be walked without a lock. */

    /* From the config, which may change at any time. */
    _Atomic uint64_t quota_bytes; /* On each device. */
    _Atomic bool is_configured, is_admin, may_map;

    /* What counts against the limits that hold across all devices. */
    _Atomic uint64_t streams, leases, allocations, holds, slabs, mappings, names, metadata_bytes;
    _Atomic uint64_t tickets, kept_request_bytes;

    struct requests requests; /* Under a lock of the service's. */
};

/* Adds to one of those counts, unless that would pass the limit. */
static inline bool tenant_charge(_Atomic uint64_t *count, uint64_t amount, uint64_t limit)
{
    uint64_t seen = atomic_load(count);
    while (range_fits(seen, amount, limit))
        if (atomic_compare_exchange_weak(count, &seen, seen + amount))
            return true;
    return false;
}
