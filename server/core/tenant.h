/* A tenant, as the ledgers of all devices know it. It lasts until the daemon ends, even once the
 * config no longer has it, since its memory may. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "common/error.h"
#include "common/limits.h"
#include "server/core/dedup_table.h"

#define NO_QUOTA UINT64_MAX
#define MAX_QUEUED_REQUEST_BYTES (64 * MIB) /* Unpacked, of the slow calls that wait. */

struct tenant {
    char name[MAX_TENANT_NAME_BYTES + 1];
    struct tenant *_Atomic next; /* The list only grows, so it can be walked without a lock. */

    /* From the config, which may change at any time. */
    _Atomic uint64_t quota_bytes; /* On each device. */
    _Atomic bool is_configured, may_map;
    _Atomic bool is_alone; /* There is no other tenant in good standing. */
    bool is_dynamic;       /* An admin made it by a call. It counts as configured for good. */

    /* What counts against the limits that hold across all devices. */
    _Atomic uint64_t streams, leases, allocations, holds, dedicated_count, mappings, names,
        metadata_bytes;
    _Atomic uint64_t tickets, kept_request_bytes, queued_request_bytes, evictable_allocations;
    _Atomic uint64_t direct_connections, rings;
    uint64_t descriptors; /* Under the lock of device/descriptors.c. */

    struct dedup_table dedup_table; /* Under a lock in server/node. */
};

/* No name in a config can have a slash. */
static inline bool is_dynamic_tenant_name(const char *name)
{
    return strchr(name, '/') != NULL;
}

/* Adds to one of those counts, unless that would pass the limit. */
static inline bool tenant_charge(_Atomic uint64_t *count, uint64_t amount, uint64_t limit)
{
    uint64_t seen = atomic_load(count);
    while (range_fits(seen, amount, limit))
        if (atomic_compare_exchange_weak(count, &seen, seen + amount))
            return true;
    return false;
}
