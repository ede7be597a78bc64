/* The books as messages. A view holds a message and all that it points to but the text. */
#pragma once

#include "server/service/service.h"

static inline PbHeap encode_heap(enum heap_kind heap)
{
    return (PbHeap)(heap + 1);
}

gpupool_error *decode_heap(PbHeap heap, enum heap_kind *out);

/* The text stays in the request. */
gpupool_error *decode_spec(const PbAllocationSpec *spec, struct allocation_spec *out);

/* As one lease sees it. */
PbAllocation encode_allocation(const struct device *device, uint64_t id, uint64_t *lease_id,
                               const struct allocation_spec *spec);
PbAllocation encode_held(const struct device *device, const struct allocation *allocation,
                         uint64_t *lease_id);

struct labels_view {
    PbLabel entries[MAX_LABELS], *list[MAX_LABELS];
};

/* Returns how many there are. NULL is none. */
size_t view_labels(struct labels_view *view, const struct labels *labels);
#define VIEW_LABELS(view, from, message) \
    ((message)->n_labels = view_labels(view, from), (message)->labels = (void *)(view)->list)

struct lease_view {
    PbLease message;
    PbDuration ttl, expires_in;
    PbTimestamp created_at;
    struct labels_view labels;
};

/* With the device's lock held. */
PbLease *view_lease(struct lease_view *view, const struct device *device,
                    const struct lease *lease);

struct mapping_view {
    PbMapping message;
    struct labels_view labels;
};

PbMapping *view_mapping(struct mapping_view *view, const struct mapping *mapping);

enum { MAX_HOLDERS = 5 };

struct holders_view {
    PbHolder holders[MAX_HOLDERS], *list[MAX_HOLDERS];
    struct labels_view labels[MAX_HOLDERS];
};

PbHolder **view_holders(struct holders_view *view, const struct holder *holders, size_t count);

struct stats_view {
    PbMemoryStats message;
    PbTimestamp sampled_at;
    PbHeapStats heaps[HEAP_COUNT], *heap_list[HEAP_COUNT];
    PbExtendedStats extended;
    PbCalStatus cal;
    PbTenantStats tenants[MAX_TENANTS], *tenant_list[MAX_TENANTS];
    Google__Protobuf__UInt64Value quotas[MAX_TENANTS];
};

void view_stats(struct stats_view *view, const struct device *device,
                const struct counters *counters);
/* With the device's lock held: adds what depends on who asks. */
void view_tenants(struct stats_view *view, const struct device *device,
                  const struct rpc_call *call);
