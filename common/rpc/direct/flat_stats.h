/* A device's counters as plain numbers, each at the index of its field's number in MemoryStats. To
 * pack and unpack the message itself would take longer than all the rest of a call by a ring. */
#pragma once

#include "common/error.h"
#include "common/messages.h"

/* A newer peer may send more, and an older one fewer. */
enum { FLAT_STATS_COUNT = 64 };

struct flat_stats {
    uint64_t values[FLAT_STATS_COUNT];
};

/* It keeps the fields of the type uint64, and sampled_at. */
void flat_stats_pack(const PbMemoryStats *stats, struct flat_stats *out);

/* Gives the reply of a brief GetMemoryStats, without the device's names, for wire_free. */
gpupool_error *flat_stats_unpack(const void *bytes, size_t size, PbGetMemoryStatsResponse **out);
