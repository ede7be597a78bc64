/* How long one operation's calls have taken, and how they ended. */
#pragma once

#include "common/base.h"
#include "common/error.h"

enum { LATENCY_BUCKETS = 12 };

/* The longest time that falls into each bucket. One more bucket takes all that are longer. */
extern const uint64_t latency_limits[LATENCY_BUCKETS];

struct call_counters {
    _Atomic uint64_t by_latency[LATENCY_BUCKETS + 1], by_status[STATUS_COUNT], nanoseconds;
};

/* For every call as it ends, whether or not it was let in. */
void call_counters_add(struct call_counters *counters, enum status status, uint64_t elapsed);
