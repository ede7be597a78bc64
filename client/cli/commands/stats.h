/* gpupool stats: shows how full each device is, all of its counters, or one view of them. */
#pragma once

#include "client/cli/support/context.h"

/* gpupool top --json prints the same. */
int run_stats(struct cli *cli);
