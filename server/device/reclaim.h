/* Bringing freed memory back to its pool, and unused cache back to the driver. Reclaiming goes in
 * short steps with jobs in between, so that only a job that needs the memory waits for it.
 *
 * These are for the device's own thread. Each is entered with the lock held, and may drop it. */
#pragma once

#include "server/device/state.h"

/* False if there was nothing that it could do, and then it has kept the lock. */
bool device_reclaim_step(struct device *device);
/* Finishes all the reclaiming that is due at the time of the call. No job runs meanwhile. */
void device_finish_reclaiming(struct device *device);

/* The next two functions may give &job_waits. The job then returns that, with no batch or plan
 * open. Other jobs go on, and it is run again from its start once the wait is over. It never waits
 * twice for one amount. */
extern gpupool_error job_waits;
/* Waits for an amount of reclaiming that is in proportion to `bytes`. */
gpupool_error *device_await_reclaiming(struct device *device, uint64_t bytes);
/* Waits for all of it, and then finishes what has become due since. */
gpupool_error *device_await_all_reclaiming(struct device *device);

/* Gives the driver back the free extents that no block has left since `idle_since`, or with
 * UINT64_MAX all free extents. */
gpupool_error *device_trim(struct device *device, uint64_t idle_since);
/* Gives back the free extents of each reservation whose job needs that room for CUDA. They would
 * otherwise take what is promised to others. */
gpupool_error *device_trim_overdrawn(struct device *device);
