/* The clock that all expiry reads. It follows real time but advances at most 250 ms between two
 * ticks, so time in which the daemon was paused is not counted against clients. */
#pragma once

#include "common/base.h"

#define LEASE_CLOCK_MAX_STEP (250 * MILLISECOND)

struct lease_clock {
    uint64_t now, real_at_last_tick;
};

static inline uint64_t lease_clock_tick(struct lease_clock *clock, uint64_t real)
{
    clock->now += min_u64(subtract_floor(real, clock->real_at_last_tick), LEASE_CLOCK_MAX_STEP);
    clock->real_at_last_tick = max_u64(real, clock->real_at_last_tick);
    return clock->now;
}
