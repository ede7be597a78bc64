/* Restores what keeps shared allocations alive: holds, mappings and names. */
#pragma once

#include "server/core/restore/state.h"

/* `why` is what the loss of a name is reported with. */
gpupool_error *restore_owners(struct restore *restore, const gpupool_error *why);
