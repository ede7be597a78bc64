/* Restores allocations. A shared one has no owner yet, and is listed in the restore's state. */
#pragma once

#include "server/core/restore/state.h"

gpupool_error *restore_allocations(struct restore *restore);
