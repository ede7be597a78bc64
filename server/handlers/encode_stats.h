/* A device's statistics as messages, with the two published views of its counters. */
#pragma once

#include "common/messages.h"
#include "server/node/stats.h"

struct stats_view {
    PbMemoryStats message;
    PbTimestamp sampled_at;
    PbHeapStats heaps[HEAP_COUNT], *heap_list[HEAP_COUNT];
    PbExtendedStats extended;
    PbCalStatus cal;
    PbTenantStats tenants[MAX_TENANTS], *tenant_list[MAX_TENANTS];
    Google__Protobuf__UInt64Value quotas[MAX_TENANTS];
};

/* Without the heaps, the tenants and the two views. */
void view_brief_stats(struct stats_view *view, const struct device_stats *stats);
void view_stats(struct stats_view *view, const struct device_stats *stats);
