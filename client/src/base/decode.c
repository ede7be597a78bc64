#include "client/src/base/decode.h"

#include "common/properties.h"
#include "common/text.h"
#include "common/units.h"
#include "common/views.h"

void decode_properties(const struct server *server, const PbDeviceProperties *from,
                       gpupool_device_properties *to)
{
#define COPY_TEXT(name, bytes) text_copy(to->name, sizeof to->name, from->name);
#define COPY_NUMBER(name, type) to->name = from->name;
#define COPY_FLAG(name) to->name = from->name != 0;
    *to = (gpupool_device_properties){
        .struct_size = sizeof *to, .index = from->index, .kind = (gpupool_device_kind)from->kind};
    text_copy(to->server, sizeof to->server, server->address->text);
    TEXT_PROPERTIES(COPY_TEXT)
    NUMBER_PROPERTIES(COPY_NUMBER)
    FLAG_PROPERTIES(COPY_FLAG)
}

void decode_stats(const PbMemoryStats *from, gpupool_memory_stats *to)
{
    *to = (gpupool_memory_stats){.struct_size = sizeof *to,
                                 .sampled_at_ns = (int64_t)PB_NANOSECONDS(from->sampled_at)};
    DEVICE_COUNTERS(COUNTER_COPY)
    to->allowance_bytes = from->allowance_bytes;
}

void decode_heap_stats(const PbHeapStats *from, gpupool_heap_stats *to)
{
    *to = (gpupool_heap_stats){.struct_size = sizeof *to, .heap = from->heap};
    HEAP_COUNTERS(COUNTER_COPY)
}

#define COPY_RENAMED(theirs, ours) to->theirs = from->ours;

void decode_extended(const PbExtendedStats *from, gpupool_extended_stats *to)
{
    *to = (gpupool_extended_stats){.struct_size = sizeof *to};
    EXTENDED_INTEGERS(COPY_RENAMED)
    EXTENDED_REALS(COPY_RENAMED)
    text_copy(to->LastUpdate, sizeof to->LastUpdate,
              format_time(PB_NANOSECONDS(from->last_update)).text);
}

void decode_cal(const PbCalStatus *from, gpupool_cal_status *to)
{
    to->struct_size = sizeof *to;
    CAL_FIELDS(COPY_RENAMED)
}

size_t decode_labels(const void *entries, size_t count, gpupool_label out[VIEW_LABELS])
{
    PbLabel *const *list = entries;
    count = min_u64(count, VIEW_LABELS);
    for (size_t i = 0; i < count; i++)
        out[i] = (gpupool_label){list[i]->key, list[i]->value};
    return count;
}

const gpupool_lease_info *view_lease(struct lease_view *view, const PbLease *lease)
{
    view->info = (gpupool_lease_info){
        .struct_size = sizeof view->info,
        .id = lease->id,
        .ttl_ms = PB_NANOSECONDS(lease->ttl) / MILLISECOND,
        .expires_in_ms = PB_NANOSECONDS(lease->expires_in) / MILLISECOND,
        .created_at_ns = (int64_t)PB_NANOSECONDS(lease->created_at),
        .labels = view->labels,
        .label_count = decode_labels(lease->labels, lease->n_labels, view->labels),
        .active_bytes = lease->active_bytes,
        .requested_bytes = lease->requested_bytes,
        .allocation_count = lease->allocation_count,
        .tenant = lease->tenant,
        .reserve_bytes = lease->reserve_bytes,
        .drawn_bytes = lease->drawn_bytes,
        .external = lease->external != 0,
        .limit_bytes = lease->limit_bytes,
        .parent_lease_id = lease->parent_lease_id,
        .measured = lease->measured != 0,
        .used_bytes = lease->used_bytes,
        .uncertain_bytes = lease->uncertain_bytes,
        .key = lease->key,
        .has_token = lease->has_token != 0,
    };
    return &view->info;
}

const gpupool_mapping_info *view_mapping(struct mapping_view *view, const PbMapping *mapping)
{
    view->info = (gpupool_mapping_info){
        .struct_size = sizeof view->info,
        .allocation_id = mapping->allocation_id,
        .active_bytes = mapping->active_bytes,
        .lease_id = mapping->lease_id,
        .labels = view->labels,
        .label_count = decode_labels(mapping->labels, mapping->n_labels, view->labels),
    };
    return &view->info;
}

size_t view_holders(struct holders_view *view, PbHolder *const *holders, size_t count)
{
    count = min_u64(count, VIEW_HOLDERS);
    for (size_t i = 0; i < count; i++) {
        view->infos[i] = (gpupool_holder_info){
            sizeof *view->infos,
            holders[i]->lease_id,
            holders[i]->active_bytes,
            view->labels[i],
            decode_labels(holders[i]->labels, holders[i]->n_labels, view->labels[i]),
            holders[i]->tenant};
        view->list[i] = &view->infos[i];
    }
    return count;
}

size_t view_unheld(struct unheld_view *view, PbUnheldName *const *names, size_t count)
{
    count = min_u64(count, VIEW_HOLDERS);
    for (size_t i = 0; i < count; i++) {
        view->infos[i] = (gpupool_unheld_name_info){
            .struct_size = sizeof *view->infos,
            .name = names[i]->name,
            .active_bytes = names[i]->active_bytes,
            .tenant = names[i]->tenant,
            .evictable = names[i]->evictable != 0,
        };
        view->list[i] = &view->infos[i];
    }
    return count;
}

static void view_users(struct device_view *view, const PbDevice *device)
{
    view->info.measured_leases = view->measured_list;
    view->info.measured_lease_count = min_u64(device->n_measured_leases, VIEW_HOLDERS);
    for (size_t i = 0; i < view->info.measured_lease_count; i++)
        view->measured_list[i] = view_lease(&view->measured[i], device->measured_leases[i]);
    view->info.processes = view->process_list;
    view->info.process_count = min_u64(device->n_processes, VIEW_HOLDERS);
    for (size_t i = 0; i < view->info.process_count; i++) {
        const PbProcess *process = device->processes[i];
        view->processes[i] = (gpupool_process_info){sizeof *view->processes, process->pid,
                                                    process->name, process->used_bytes};
        view->process_list[i] = &view->processes[i];
    }
}

void view_device(struct device_view *view, const struct server *server, const PbDevice *device)
{
    view->info = (gpupool_device_info){
        .struct_size = sizeof view->info,
        .properties = &view->properties,
        .stats = &view->stats,
        .extended = &view->extended,
        .cal = &view->cal,
        .heaps = view->heap_list,
        .heap_count = min_u64(device->stats->n_heaps, VIEW_HEAPS),
        .holders = view->holders.list,
        .holder_count = view_holders(&view->holders, device->holders, device->n_holders),
        .unheld_names = view->unheld.list,
        .unheld_name_count =
            view_unheld(&view->unheld, device->unheld_names, device->n_unheld_names),
    };
    decode_properties(server, device->properties, &view->properties);
    decode_stats(device->stats, &view->stats);
    decode_extended(device->extended, &view->extended);
    decode_cal(device->cal, &view->cal);
    view_users(view, device);
    view->info.tenants = view->tenant_list;
    view->info.tenant_count = min_u64(device->stats->n_tenants, MAX_TENANTS);
    for (size_t i = 0; i < view->info.tenant_count; i++) {
        const PbTenantStats *tenant = device->stats->tenants[i];
        view->tenants[i] = (gpupool_tenant_info){
            .struct_size = sizeof *view->tenants,
            .tenant = tenant->tenant,
            .used_bytes = tenant->used_bytes,
            .quota_bytes = tenant->quota_bytes ? tenant->quota_bytes->value : GPUPOOL_UNLIMITED,
            .live_leases = tenant->live_leases,
            .num_quota_refusals = tenant->num_quota_refusals,
            .evictable_bytes = tenant->evictable_bytes,
            .cache_bytes = tenant->cache_bytes,
        };
        view->tenant_list[i] = &view->tenants[i];
    }
    for (size_t i = 0; i < view->info.heap_count; i++) {
        decode_heap_stats(device->stats->heaps[i], &view->heaps[i]);
        view->heap_list[i] = &view->heaps[i];
    }
}
