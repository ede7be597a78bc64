/* The calls of the backend for dedicated memory, and its descriptors in the vault.
 *
 * The first three are for the device's own thread. Each is entered with the lock held, and drops it
 * around every call of the backend, so leases may end meanwhile. */
#pragma once

#include "server/device/state.h"

/* Has the backend create it or, if it is wrapped, import the descriptor. On failure the struct is
 * freed. */
gpupool_error *device_make_dedicated(struct device *device, struct dedicated *dedicated,
                                     int descriptor, uint64_t used_bytes);
/* Gives a new descriptor for it. A mapping must keep it alive meanwhile. */
gpupool_error *device_export(struct device *device, const struct dedicated *dedicated, int *out);
/* Has the backend release the oldest that was dropped. */
void device_release_oldest_dedicated(struct device *device);

/* For a restore: imports it from the vault, by its keys. NOT_FOUND if the vault lacks one. */
gpupool_error *dedicated_adopt(struct device *device, struct dedicated *dedicated,
                               uint64_t used_bytes);

/* How many descriptors such memory keeps open. They count against its tenant. */
uint64_t dedicated_descriptor_count(const struct device *device, enum heap_kind heap,
                                    bool is_wrapped);
