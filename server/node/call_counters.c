#include "server/node/call_counters.h"

const uint64_t latency_limits[LATENCY_BUCKETS] = {
    25 * MICROSECOND,  50 * MICROSECOND, 100 * MICROSECOND,
    250 * MICROSECOND, MILLISECOND,      2500 * MICROSECOND,
    10 * MILLISECOND,  25 * MILLISECOND, 100 * MILLISECOND,
    250 * MILLISECOND, SECOND,           10 * SECOND};

void call_counters_add(struct call_counters *counters, enum status status, uint64_t elapsed)
{
    INVARIANT(status < STATUS_COUNT);
    size_t bucket = 0;
    while (bucket < LATENCY_BUCKETS && elapsed > latency_limits[bucket])
        bucket++;
    counters->by_latency[bucket]++;
    counters->by_status[status]++;
    counters->nanoseconds += elapsed;
}
