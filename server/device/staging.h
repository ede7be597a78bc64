/* The buffers in which a transfer's bytes wait between a connection and a GPU.
 *
 * A slow client can keep one for long, and a backend has few that are pinned. So a tenant gets
 * those only while it holds fewer than are free, and otherwise plain memory, which costs a copy. */
#pragma once

#include "server/device/state.h"

/* For at most PIECE_BYTES. NULL without memory. Both take the lock themselves. */
char *staging_take(struct device *device, const struct tenant *tenant, size_t size);
/* Takes NULL. */
void staging_give(struct device *device, char *buffer);
