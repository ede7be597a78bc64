/* A device's counters, and what each tenant has of it. */
#pragma once

#include "server/node/node.h"

struct tenant_stats {
    const char *name;
    uint64_t used_bytes, evictable_bytes, cache_bytes, live_leases, num_quota_refusals;
    uint64_t quota_bytes; /* Or NO_QUOTA. */
};

/* As one caller sees it. */
struct device_stats {
    uint32_t index;
    const struct properties *properties;
    struct counters counters;
    uint64_t allowance_bytes; /* What the caller could still allocate. */
    size_t tenant_count;
    struct tenant_stats tenants[MAX_TENANTS];
};

gpupool_error *node_get_memory_stats(const struct caller *caller, const char *device,
                                     struct device_stats *out);

/* For other operations, with the device's lock held: fills in all but the counters, which must be
 * there already. */
void stats_complete(struct device_stats *stats, const struct caller *caller, struct device *device);

/* ---- For the metrics, which have no caller. Devices go by their index. ---- */

const struct properties *node_device_properties(const struct node *node, size_t index);
/* False if the device has failed. */
bool node_read_counters(struct node *node, size_t index, struct counters *out);
/* False for a tenant that is not in the config and has nothing on the device. */
bool node_read_tenant(struct node *node, size_t index, const struct tenant *tenant,
                      struct tenant_stats *out);
