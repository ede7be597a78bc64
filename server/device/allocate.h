/* Allocating and freeing. Both take the lock themselves. */
#pragma once

#include "server/device/state.h"

struct allocate_job {
    struct job job; /* The caller sets `done` and the tenant. */
    struct device *device;
    struct alloc_batch batch;
    uint64_t *ids;  /* The result: one for each item. */
    int descriptor; /* Of a wrapped item. */
};

/* A hit, which the pool's cache can serve, is answered on the caller's thread. A miss needs the
 * driver or an eviction, and is answered on the device's own. */
void device_allocate(struct allocate_job *job);

/* Frees those of the ids that the lease holds. */
void device_free(struct device *device, struct scope scope, uint64_t lease_id, const uint64_t *ids,
                 size_t count);
