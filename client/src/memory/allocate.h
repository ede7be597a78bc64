/* Allocating blocks and freeing them. Call both without the lock. */
#pragma once

#include "client/src/base/state.h"

/* One call for at most MAX_BATCH_ITEMS blocks, all or none. A size of 0 gives NULL. */
gpupool_error *allocate_blocks(gpupool_lease *lease, const size_t *sizes, size_t count,
                               const gpupool_alloc_options *options, void **out);

/* Lowers the count of the block that the pointer is in, and frees it at 0. Takes NULL. */
enum pointer_rule { ANYWHERE_IN_BLOCK, AT_START_OF_BLOCK };
gpupool_error *decrement_block(gpupool_client *client, const void *pointer, enum pointer_rule rule);
