/* What holds a drain up: a server's leases, and its names that are not evictable. */
#pragma once

#include "client/cli/support/context.h"

/* Arrays of the items that `gpupool leases --json` and `gpupool names --json` give. */
struct holdings {
    json_t *leases, *names;
};

/* Prints a line on stderr for each, and replaces the arrays' items. It reports what it cannot list.
 */
void holdings_list(struct cli *cli, struct holdings *holdings);

/* "2 leases and 1 name", from malloc. */
NEVER_NULL char *holdings_text(const gpupool_drain_info *counts);
