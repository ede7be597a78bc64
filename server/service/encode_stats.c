/* The counters as messages. */
#include "common/views.h"
#include "server/service/encode.h"

static double ratio(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}

static PbExtendedStats as_extended(const struct counters *from)
{
    PbExtendedStats to = pb_extended_stats();
    to.total_memory_bytes = from->device_total_bytes;
    to.used_memory_bytes = from->active_bytes;
    to.peak_memory_usage_bytes = from->peak_active_bytes;
    to.available_memory_bytes = from->available_bytes;
    to.pooled_memory_bytes = from->cached_bytes;
    to.pinned_memory_bytes =
        from->heaps[HEAP_PINNED].active_bytes + from->heaps[HEAP_WRITE_COMBINED].active_bytes;
    to.unified_memory_bytes = from->heaps[HEAP_MANAGED].active_bytes;
    to.allocation_count = from->num_allocs;
    to.deallocation_count = from->num_frees;
    to.pool_hits = from->pool_hits;
    to.pool_misses = from->pool_misses;
    to.host_to_device_transfers = from->host_to_device_transfers;
    to.device_to_host_transfers = from->device_to_host_transfers;
    to.total_transferred_bytes = from->total_transferred_bytes;
    to.pool_efficiency = ratio(from->pool_hits, from->pool_hits + from->pool_misses);
    to.memory_fragmentation = ratio(
        subtract_floor(from->available_bytes, from->largest_block_bytes), from->available_bytes);
    /* A byte a nanosecond is 1,000 MB/s. */
    to.average_bandwidth = 1000 * ratio(from->total_transferred_bytes, from->transfer_nanoseconds);
    return to;
}

static uint32_t mebibytes(uint64_t bytes)
{
    return (uint32_t)(bytes / MIB);
}

static PbCalStatus as_cal(const struct counters *from, enum device_kind kind)
{
#define ONE_FIELD(...) +1
    const struct heap_counters *heaps = from->heaps;
    uint64_t window = kind == DEVICE_KIND_CPU ? UINT64_MAX : from->bar1_free_bytes;
    PbCalStatus to = pb_cal_status();
    to.struct_size = (1 CAL_FIELDS(ONE_FIELD)) * sizeof(uint32_t);
    to.avail_local_ram = mebibytes(from->available_bytes);
    to.avail_visible_heap = mebibytes(min_u64(from->available_bytes, window));
    to.avail_invisible_heap = mebibytes(subtract_floor(from->available_bytes, window));
    to.avail_uncached_remote_ram = mebibytes(heaps[HEAP_WRITE_COMBINED].available_bytes);
    to.avail_cached_remote_ram = mebibytes(heaps[HEAP_PINNED].available_bytes);
    to.avail_coherent_heap = mebibytes(heaps[HEAP_MANAGED].available_bytes);
    to.largest_block_visible_heap = mebibytes(min_u64(from->largest_block_bytes, window));
    to.largest_block_invisible_heap = mebibytes(subtract_floor(from->largest_block_bytes, window));
    to.largest_block_remote_heap = mebibytes(heaps[HEAP_WRITE_COMBINED].largest_block_bytes);
    to.largest_block_cached_remote_heap = mebibytes(heaps[HEAP_PINNED].largest_block_bytes);
    to.largest_block_coherent_heap = mebibytes(heaps[HEAP_MANAGED].largest_block_bytes);
    to.avail_direct_heap = to.largest_block_direct_heap = mebibytes(from->largest_mappable_bytes);
    to.avail_cached_remote_shared_heap = to.largest_block_cached_remote_shared_heap =
        mebibytes(heaps[HEAP_PINNED].largest_mappable_bytes);
    return to;
}

static void encode_heap_counters(const struct heap_counters *from, PbHeapStats *to)
{
    *to = pb_heap_stats();
    HEAP_COUNTERS(COUNTER_COPY)
}

void view_stats(struct stats_view *view, const struct device *device,
                const struct counters *counters)
{
    const struct counters *from = counters;
    PbMemoryStats *to = &view->message;
    *to = pb_memory_stats();
    DEVICE_COUNTERS(COUNTER_COPY)
    to->uuid = device_uuid(device);
    to->index = device->config.index;
    to->heaps = view->heap_list;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        if (counters->heaps[heap].total_bytes == 0)
            continue;
        encode_heap_counters(&counters->heaps[heap], to->heaps[to->n_heaps++] = &view->heaps[heap]);
        view->heaps[heap].heap = encode_heap(heap);
    }
    view->sampled_at = pb_timestamp(wall_ns());
    view->extended = as_extended(counters);
    view->cal = as_cal(counters, device->backend->properties.kind);
    to->sampled_at = view->extended.last_update = &view->sampled_at;
}

static void add_tenant(struct stats_view *view, struct tenant *tenant, const struct share *share)
{
    size_t at = view->message.n_tenants++;
    PbTenantStats *to = view->tenant_list[at] = &view->tenants[at];
    *to = pb_tenant_stats();
    to->tenant = tenant->name;
    to->used_bytes = share->used_bytes;
    to->live_leases = share->live_leases;
    to->num_quota_refusals = share->num_quota_refusals;
    google__protobuf__uint64_value__init(&view->quotas[at]);
    view->quotas[at].value = tenant->quota_bytes;
    to->quota_bytes = view->quotas[at].value == NO_QUOTA ? NULL : &view->quotas[at];
}

void view_tenants(struct stats_view *view, const struct device *device, const struct rpc_call *call)
{
    static const struct share nothing;
    const struct service *service = rpc_call_context(call);
    struct caller caller = caller_of(call);
    view->message.tenants = view->tenant_list;
    for (struct tenant *tenant = access_tenants(service->access); tenant; tenant = tenant->next) {
        if (caller.role == ROLE_USER && tenant != caller.tenant)
            continue;
        const struct share *share = share_find(&device->books, tenant);
        share = share ? share : &nothing;
        if (tenant->is_configured || share->used_bytes || share->live_leases)
            add_tenant(view, tenant, share);
        if (tenant == caller.tenant && caller.role >= ROLE_USER && !service->is_draining)
            view->message.allowance_bytes =
                min_u64(view->message.available_bytes,
                        subtract_floor(tenant->quota_bytes, share->used_bytes));
    }
}
