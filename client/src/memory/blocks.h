/* Giving a lease's allocations their pointers, and taking them back. */
#pragma once

#include "client/src/base/remote_range.h"
#include "client/src/memory/mapping.h"

/* ---- Without the lock ---- */

/* Gives each new allocation a pointer under the lease, or none. On failure it frees them. */
gpupool_error *blocks_adopt(gpupool_lease *lease, PbAllocation *const *allocations, size_t count,
                            bool is_mapped, void **out);
/* The same for those that a call has made the lease hold. One that has a pointer already gets a
 * higher count, and stays on failure. `ended_frees` is the server's from before that call. */
gpupool_error *blocks_adopt_held(gpupool_lease *lease, PbAllocation *const *allocations,
                                 size_t count, bool is_mapped, uint64_t ended_frees, void **out);

/* The range of `size` bytes at a device pointer. `host` is the other side of the copy, or NULL. */
gpupool_error *blocks_find_range(gpupool_client *client, const void *pointer, size_t size,
                                 const void *host, struct remote_range *out);

/* ---- With the lock held ---- */

/* It does not tell the server. The caller closes the mapping that it returns, without the lock. */
struct mapping *block_drop(struct block *block);
