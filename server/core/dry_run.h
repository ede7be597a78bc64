/* Tries a request on a copy of the ledger. The copy has the pools' free memory and the totals, but
 * no block, and only the one tenant and lease. The code that serves real requests runs on it, so
 * the two cannot disagree. */
#pragma once

#include "server/core/eviction.h"

struct dry_run; /* Opaque. */

/* Copies what the demand depends on, as it would be once the choice has been evicted. */
gpupool_error *dry_run_new(struct ledger *ledger, struct demand demand, const struct choice *choice,
                           struct dry_run **out);
/* Serves the demand on the copy, with a driver that never fails, and frees the dry run. It needs no
 * lock. Gives what was lacking, or 0. An error is one that no eviction would cure. */
gpupool_error *dry_run_execute(struct dry_run *dry_run, unsigned *out_lacks);
