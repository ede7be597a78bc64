/* The names that a lease knows itself to be writing. Opening one of them again creates nothing, so
 * undoing that open must not abandon it. All of this needs the lock. */
#pragma once

#include "client/src/base/state.h"

bool drafts_have(const gpupool_lease *lease, const char *name);
gpupool_error *drafts_add(gpupool_lease *lease, const char *name);
void drafts_remove(gpupool_lease *lease, const char *name);
void drafts_clear(gpupool_lease *lease);
