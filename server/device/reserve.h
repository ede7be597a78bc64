/* Granting a reservation. */
#pragma once

#include "server/device/state.h"

/* Acquires a lease with a reservation, and releases cache or evicts to keep that much free.
 *
 * For a job, so that no plan is under way that could take the same memory. It may drop the lock,
 * and may give &job_waits. */
gpupool_error *device_reserve(struct device *device, struct lease_terms terms, struct lease **out);
