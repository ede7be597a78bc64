/* Shares out the half of `ulimit -n` that is for mappings, memfds and the map socket's connections.
 *
 * A mapping cannot be taken back. So a tenant may hold only as many descriptors as it leaves free,
 * and whoever comes later finds some. */
#pragma once

#include "server/core/tenant.h"

/* Takes so many off `ulimit -n` before it is halved, for the extents that a vault keeps. */
void descriptors_set_aside(uint64_t count);

/* These may be called on any thread, under any lock. The error is LIMIT_EXCEEDED. */
gpupool_error *descriptors_take(struct tenant *tenant, uint64_t count);
/* For those that are open already, after a restore. */
void descriptors_take_anyway(struct tenant *tenant, uint64_t count);
void descriptors_give_back(struct tenant *tenant, uint64_t count);

/* How many connections to the map socket may be open before they have shown a ticket. */
uint64_t descriptors_max_unticketed(void);
