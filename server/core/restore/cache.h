/* Restores the cache's entries, in the order in which they were put. One that has lost its memory,
 * its namespace or its tenant is simply not there any more. */
#pragma once

#include "server/core/restore/state.h"

/* After the allocations, since its pages are wholly free extents. */
gpupool_error *restore_cache(struct restore *restore);
