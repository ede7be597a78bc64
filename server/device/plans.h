/* Carrying out a pool's plans: the calls of the backend for its extents, their descriptors in the
 * vault, and their records. */
#pragma once

#include "server/device/state.h"

/* Carries out a plan and commits it, also after a failure. For the device's own thread, with the
 * lock held. It drops the lock meanwhile, so leases may end. */
gpupool_error *device_run_plan(struct device *device, struct plan *plan);

/* These two do the same before that thread has started. The second takes its one step's extent
 * from the vault, and gives NOT_FOUND if that lacks the key. */
gpupool_error *plan_run_alone(struct device *device, struct plan *plan);
gpupool_error *plan_adopt(struct device *device, struct plan *plan, uint64_t key);

/* At the device's end: frees what it knows of the extents that are left, and leaves their memory.
 */
void device_forget_extents(struct device *device);
