/* Shares out `ulimit -n`: first what is set aside for the extents that a vault keeps, and then the
 * half of the rest that is for mappings, memfds and the map socket's connections.
 *
 * A mapping cannot be taken back. So a tenant may hold only as many descriptors as it leaves free,
 * and whoever comes later finds some. */
#pragma once

#include "server/core/tenant.h"

/* There are always enough for the large extents, since only so many may be small. */
void descriptors_set_aside(uint64_t count, uint64_t max_small_extents);

/* For an extent of one granule that gets a descriptor. The error is LIMIT_EXCEEDED. */
gpupool_error *descriptors_take_small_extent(void);
void descriptors_give_back_small_extent(void);
uint64_t descriptors_small_extents_left(void);

/* These may be called on any thread, under any lock. The error is LIMIT_EXCEEDED. */
gpupool_error *descriptors_take(struct tenant *tenant, uint64_t count);
/* For those that are open already, after a restore. */
void descriptors_take_anyway(struct tenant *tenant, uint64_t count);
void descriptors_give_back(struct tenant *tenant, uint64_t count);

/* How many connections to the map socket may be open before they have shown a ticket. */
uint64_t descriptors_max_unticketed(void);
