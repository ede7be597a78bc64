/* Replies as the public structs. A view holds a struct and the lists that it points to; its text
 * stays in the reply. */
#pragma once

#include "client/src/base/state.h"
#include "common/counters.h"

void decode_properties(const struct server *server, const PbDeviceProperties *from,
                       gpupool_device_properties *to);
void decode_stats(const PbMemoryStats *from, gpupool_memory_stats *to);
void decode_heap_stats(const PbHeapStats *from, gpupool_heap_stats *to);
void decode_extended(const PbExtendedStats *from, gpupool_extended_stats *to);
void decode_cal(const PbCalStatus *from, gpupool_cal_status *to);

/* Room for what a later server may send. */
enum { VIEW_LABELS = 2 * MAX_LABELS, VIEW_HOLDERS = 5, VIEW_HEAPS = 2 * HEAP_COUNT };

/* `entries` is the list of any of the wire's maps of labels. Returns how many there are. */
size_t decode_labels(const void *entries, size_t count, gpupool_label out[VIEW_LABELS]);

struct lease_view {
    gpupool_lease_info info;
    gpupool_label labels[VIEW_LABELS];
};
const gpupool_lease_info *view_lease(struct lease_view *view, const PbLease *lease);

struct mapping_view {
    gpupool_mapping_info info;
    gpupool_label labels[VIEW_LABELS];
};

const gpupool_mapping_info *view_mapping(struct mapping_view *view, const PbMapping *mapping);

struct holders_view {
    gpupool_holder_info infos[VIEW_HOLDERS];
    gpupool_label labels[VIEW_HOLDERS][VIEW_LABELS];
    const gpupool_holder_info *list[VIEW_HOLDERS];
};

/* Returns how many are in the list. */
size_t view_holders(struct holders_view *view, PbHolder *const *holders, size_t count);

struct unheld_view {
    gpupool_unheld_name_info infos[VIEW_HOLDERS];
    const gpupool_unheld_name_info *list[VIEW_HOLDERS];
};

size_t view_unheld(struct unheld_view *view, PbUnheldName *const *names, size_t count);

struct device_view {
    gpupool_device_info info;
    gpupool_device_properties properties;
    gpupool_memory_stats stats;
    gpupool_extended_stats extended;
    gpupool_cal_status cal;
    gpupool_heap_stats heaps[VIEW_HEAPS];
    struct holders_view holders;
    struct unheld_view unheld;
    struct lease_view measured[VIEW_HOLDERS];
    const gpupool_lease_info *measured_list[VIEW_HOLDERS];
    gpupool_process_info processes[VIEW_HOLDERS];
    const gpupool_process_info *process_list[VIEW_HOLDERS];
    const gpupool_heap_stats *heap_list[VIEW_HEAPS];
    gpupool_tenant_info tenants[MAX_TENANTS];
    const gpupool_tenant_info *tenant_list[MAX_TENANTS];
};

/* All but the ordinal. */
void view_device(struct device_view *view, const struct server *server, const PbDevice *device);
