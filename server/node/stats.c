#include "server/node/stats.h"

static bool read_tenant(struct device *device, const struct tenant *tenant,
                        struct tenant_stats *out)
{
    INVARIANT(holds_mutex(&device->lock));
    *out = (struct tenant_stats){.name = tenant->name, .quota_bytes = tenant->quota_bytes};
    const struct tenant_account *account = account_find(&device->ledger, tenant);
    if (account) {
        out->used_bytes = account->used_bytes;
        out->evictable_bytes = account_evictable_bytes(&device->ledger, account);
        out->cache_bytes = account->cache ? account->cache->value_bytes : 0;
        out->live_leases = account->live_leases;
        out->num_quota_refusals = account->num_quota_refusals;
    }
    return tenant->is_configured || out->used_bytes || out->live_leases;
}

static uint64_t allowance_of(const struct caller *caller, const struct tenant_stats *own,
                             uint64_t available_bytes)
{
    if (caller->role < ROLE_USER || node_is_draining(caller->node))
        return 0;
    INVARIANT(own->evictable_bytes <= own->used_bytes);
    uint64_t kept_bytes = own->used_bytes - own->evictable_bytes;
    return min_u64(available_bytes, subtract_floor(own->quota_bytes, kept_bytes));
}

void stats_complete(struct device_stats *stats, const struct caller *caller, struct device *device)
{
    stats->index = device->config.index;
    stats->properties = &device->backend->properties;
    stats->allowance_bytes = 0;
    stats->tenant_count = 0;
    for (const struct tenant *tenant = access_tenants(caller->node->access); tenant;
         tenant = tenant->next) {
        /* Observers and admins see every tenant's figures. */
        if (caller->role == ROLE_USER && tenant != caller->tenant)
            continue;
        struct tenant_stats *figures = &stats->tenants[stats->tenant_count];
        if (read_tenant(device, tenant, figures))
            stats->tenant_count++;
        if (tenant == caller->tenant)
            stats->allowance_bytes = allowance_of(caller, figures, stats->counters.available_bytes);
    }
}

gpupool_error *node_get_memory_stats(const struct caller *caller, const char *device,
                                     struct device_stats *out)
{
    struct device *found = NULL;
    TRY(node_find_device(caller->node, device, &found));
    ledger_read_counters(device_enter(found), &out->counters);
    stats_complete(out, caller, found);
    device_leave(found);
    return NULL;
}

const struct properties *node_device_properties(const struct node *node, size_t index)
{
    return &node->devices[index]->backend->properties;
}

bool node_read_counters(struct node *node, size_t index, struct counters *out)
{
    struct device *device = node->devices[index];
    ledger_read_counters(device_enter(device), out);
    bool is_working = !device_has_failed(device);
    device_leave(device);
    return is_working;
}

bool node_read_tenant(struct node *node, size_t index, const struct tenant *tenant,
                      struct tenant_stats *out)
{
    struct device *device = node->devices[index];
    device_enter(device);
    bool is_listed = read_tenant(device, tenant, out);
    device_leave(device);
    return is_listed;
}
