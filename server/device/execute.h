/* The calls of the backend that take memory from the driver or give it back, and the entries in the
 * ledger that follow from them.
 *
 * These are for the device's own thread. Each is entered with the lock held, and drops it around
 * every call of the backend, so leases may end meanwhile. */
#pragma once

#include "server/device/state.h"

/* Asks the driver how much memory is free, and records that. */
void device_sample_free(struct device *device);
/* Only records it. It may also be called before the device's thread has started. */
void device_record_sample(struct device *device, struct sample sample);

/* Carries out a plan and commits it, also after a failure. */
gpupool_error *device_run_plan(struct device *device, struct plan *plan);

/* The addresses for the pool of a reservation of that size. */
gpupool_error *device_reserve_addresses(struct device *device, uint64_t reserve_bytes,
                                        uint64_t *out_base);
void device_free_addresses(struct device *device, uint64_t base, uint64_t reserve_bytes);

/* Has the backend create dedicated memory or, if it is wrapped, import the descriptor. On failure
 * the struct is freed. */
gpupool_error *device_make_dedicated(struct device *device, struct dedicated *dedicated,
                                     int descriptor, uint64_t used_bytes);
/* Gives a new descriptor for it. A mapping must keep it alive meanwhile. */
gpupool_error *device_export(struct device *device, const struct dedicated *dedicated, int *out);
/* Has the backend release the oldest that was dropped. */
void device_release_oldest_dedicated(struct device *device);
