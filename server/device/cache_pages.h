/* The cache's pages come and go on the device's own thread. Those of these functions that do not
 * submit a job are for that thread, with the lock held. They may drop it. */
#pragma once

#include "server/device/state.h"

/* Evicts entries until pages of at least `bytes` are back in the pool, all zero, or none is left.
 * Returns what those have. */
uint64_t device_shrink_cache(struct device *device, uint64_t bytes);

/* Gets a tenant pages for a put. It may get none, and never fails. */
struct page_job {
    struct job job; /* The caller sets `done`. */
    struct device *device;
    struct tenant *tenant;
    uint64_t wanted_bytes;
    bool has_got_any; /* The result. */
};

gpupool_error *page_job_run(struct job *job);
