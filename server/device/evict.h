/* Evicting to make room for a request. server/core/eviction.h says what may be evicted. */
#pragma once

#include "server/core/eviction.h"
#include "server/device/state.h"

/* It starts as all zero, and lasts for all tries of one request. */
struct eviction_attempt {
    unsigned lacks; /* What the request lacked; afterwards, what no eviction would cure. */
    bool should_retry;
    bool was_found_free; /* It has had its one retry for which nothing was evicted. */
};

/* Evicts what a request needs to succeed, the longest unused first, or else nothing.
 *
 * For the device's own thread, with the lock held. It drops the lock during each dry run, since
 * that of a large batch takes a while. */
gpupool_error *device_evict_for(struct device *device, struct demand demand,
                                struct eviction_attempt *attempt);
