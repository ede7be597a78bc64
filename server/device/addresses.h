/* The backend's addresses for a pool and, for host memory that is kept, the memfd beneath them. */
#pragma once

#include "server/device/state.h"

/* Neither needs the lock. `*key` is the one that the pool had before a restart, or 0. It changes if
 * the pool gets a new memfd. */
gpupool_error *pool_addresses_reserve(struct device *device, enum heap_kind heap,
                                      uint64_t budget_bytes, uint64_t *out_base, uint64_t *key);
gpupool_error *pool_addresses_free(struct device *device, uint64_t base, uint64_t budget_bytes,
                                   uint64_t key);

/* How many descriptors each pool keeps open. A reservation's count against its tenant. */
uint64_t pool_descriptor_count(const struct device *device);

/* The same for a reservation, by its terms' tenant, size, base and key. For the device's own
 * thread, with the lock held, which they drop meanwhile. */
gpupool_error *device_reserve_addresses(struct device *device, struct lease_terms *terms);
void device_free_addresses(struct device *device, const struct lease_terms *terms);
