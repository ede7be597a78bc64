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
    return (tenant->is_configured && !tenant->is_dynamic) || out->used_bytes || out->live_leases ||
           out->cache_bytes;
}

static uint64_t guest_allowance(const struct caller *caller, struct ledger *ledger)
{
    uint64_t id = lease_id_of_guest(ledger, caller->guest.id);
    const struct lease *lease = lease_find(ledger, ALL_TENANTS, id);
    if (!lease)
        return 0;
    const struct reservation *own = lease->reservation;
    return subtract_floor(own->size_bytes, own->active_bytes + own->credited_bytes);
}

static uint64_t allowance_of(const struct caller *caller, struct device *device,
                             const struct tenant_stats *own, uint64_t available_bytes)
{
    if (caller->role < ROLE_USER || node_is_draining(caller->node))
        return 0;
    if (caller->guest.id)
        return guest_allowance(caller, &device->ledger);
    INVARIANT(own->evictable_bytes <= own->used_bytes);
    uint64_t kept_bytes = own->used_bytes - own->evictable_bytes;
    return min_u64(available_bytes, subtract_floor(own->quota_bytes, kept_bytes));
}

/* A full list keeps the tenants that use the most. */
static void add_tenant(struct device_stats *stats, const struct tenant_stats *figures)
{
    if (stats->tenant_count < COUNT_OF(stats->tenants)) {
        stats->tenants[stats->tenant_count++] = *figures;
        return;
    }
    struct tenant_stats *least = stats->tenants;
    for (size_t i = 1; i < stats->tenant_count; i++)
        if (stats->tenants[i].used_bytes < least->used_bytes)
            least = &stats->tenants[i];
    if (least->used_bytes < figures->used_bytes)
        *least = *figures;
}

void stats_complete(struct device_stats *stats, const struct caller *caller, struct device *device)
{
    struct tenant_stats figures;
    read_tenant(device, caller->tenant, &figures);
    stats->index = device->config.index;
    stats->properties = &device->backend->properties;
    stats->allowance_bytes =
        allowance_of(caller, device, &figures, stats->counters.available_bytes);
    stats->tenant_count = 0;
    if (caller->role == ROLE_USER) {
        add_tenant(stats, &figures);
        return;
    }
    for (const struct tenant *tenant = access_tenants(caller->node->access); tenant;
         tenant = tenant->next)
        if (read_tenant(device, tenant, &figures))
            add_tenant(stats, &figures);
}

gpupool_error *node_get_memory_stats(const struct caller *caller, const char *device,
                                     struct device_stats *out)
{
    struct device *found = NULL;
    TRY(node_find_device(caller, device, &found));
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
