/* One device at work. This is the header for the layers above, and it includes the rest.
 *
 * From the lowest up, each file uses only those before it:
 *
 *   state.h     what a device consists of
 *   lock.h      the lock, which also expires leases
 *   health.h    failures and hangs
 *   transfer.h  one piece of a write, read, fill or copy, on a worker
 *   staging.h   the buffers in which a connection's bytes wait for a GPU
 *   sample.h    the driver's free memory
 *   addresses.h a pool's addresses
 *   plans.h     the calls of the backend that take or give back extents
 *   dedicated.h the same for dedicated memory
 *   keeping.h   the journal, and the restore from an earlier one
 *   reclaim.h   bringing freed memory back, and trimming the cache
 *   cache_pages.h  the cache's pages, as they come and give way
 *   evict.h     making room for a request
 *   thread.h    the device's own thread, and its queue of jobs
 *   reserve.h   granting a reservation
 *   allocate.h  allocating and freeing
 *   cache_batch.h  finding, putting and getting values */
#pragma once

#include "server/core/eviction_gain.h"
#include "server/device/addresses.h"
#include "server/device/allocate.h"
#include "server/device/cache_batch.h"
#include "server/device/dedicated.h"
#include "server/device/evict.h"
#include "server/device/health.h"
#include "server/device/keeping.h"
#include "server/device/lock.h"
#include "server/device/plans.h"
#include "server/device/reclaim.h"
#include "server/device/reserve.h"
#include "server/device/sample.h"
#include "server/device/staging.h"
#include "server/device/thread.h"
#include "server/device/transfer.h"

/* Takes the backend, whatever the result. A backend that cannot be used gives an unavailable
 * device, not an error. With a past, which may be NULL, it restores that, and changes nothing in
 * the vault. */
gpupool_error *device_open(struct backend *backend, const struct device_config *config,
                           struct device_past *past, struct device **out);
/* From here on it serves, and its journal is the vault's. */
gpupool_error *device_start(struct device *device);
/* One that has started gives all its memory back. Any other leaves what it has restored as it is.
 */
void device_close(struct device *device);

/* A heap's budget, as the device would have it. */
uint64_t device_heap_bytes(const struct backend *backend, const struct device_config *config,
                           enum heap_kind heap);

/* It takes the lock. */
void device_read_counters(struct device *device, struct counters *out);
