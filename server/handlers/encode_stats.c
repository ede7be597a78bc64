#include "server/handlers/encode_stats.h"

#include "common/views.h"
#include "server/handlers/encode.h"

static double ratio(uint64_t part, uint64_t whole)
{
    if (whole == 0)
        return 0;
    return (double)part / (double)whole;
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
    to.largest_block_direct_heap = mebibytes(from->largest_mappable_bytes);
    to.avail_direct_heap = to.largest_block_direct_heap;
    to.largest_block_cached_remote_shared_heap =
        mebibytes(heaps[HEAP_PINNED].largest_mappable_bytes);
    to.avail_cached_remote_shared_heap = to.largest_block_cached_remote_shared_heap;
    return to;
}

static void add_heap(struct stats_view *view, enum heap_kind heap, const struct heap_counters *from)
{
    PbHeapStats *to = &view->heaps[heap];
    *to = pb_heap_stats();
    HEAP_COUNTERS(COUNTER_COPY)
    to->heap = encode_heap(heap);
    view->heap_list[view->message.n_heaps++] = to;
}

static void add_tenant(struct stats_view *view, const struct tenant_stats *from)
{
    size_t index = view->message.n_tenants++;
    PbTenantStats *to = &view->tenants[index];
    *to = pb_tenant_stats();
    to->tenant = (char *)from->name;
    to->used_bytes = from->used_bytes;
    to->evictable_bytes = from->evictable_bytes;
    to->cache_bytes = from->cache_bytes;
    to->live_leases = from->live_leases;
    to->num_quota_refusals = from->num_quota_refusals;
    if (from->quota_bytes != NO_QUOTA) {
        to->quota_bytes = &view->quotas[index];
        google__protobuf__uint64_value__init(to->quota_bytes);
        to->quota_bytes->value = from->quota_bytes;
    }
    view->tenant_list[index] = to;
}

void view_brief_stats(struct stats_view *view, const struct device_stats *stats)
{
    const struct counters *from = &stats->counters;
    PbMemoryStats *to = &view->message;
    *to = pb_memory_stats();
    DEVICE_COUNTERS(COUNTER_COPY)
    to->uuid = (char *)stats->properties->uuid;
    to->index = stats->index;
    to->allowance_bytes = stats->allowance_bytes;
    view->sampled_at = pb_timestamp(wall_ns());
    to->sampled_at = &view->sampled_at;
}

void view_stats(struct stats_view *view, const struct device_stats *stats)
{
    const struct counters *from = &stats->counters;
    PbMemoryStats *to = &view->message;
    view_brief_stats(view, stats);
    to->heaps = view->heap_list;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        if (from->heaps[heap].total_bytes)
            add_heap(view, heap, &from->heaps[heap]);
    to->tenants = view->tenant_list;
    for (size_t i = 0; i < stats->tenant_count; i++)
        add_tenant(view, &stats->tenants[i]);

    view->extended = as_extended(from);
    view->extended.last_update = &view->sampled_at;
    view->cal = as_cal(from, stats->properties->kind);
}
