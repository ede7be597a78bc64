/* What main hands to a command. */
#pragma once

#include "client/cli/support/options.h"
#include "client/cli/support/output.h"

struct cli {
    struct options options;
    uint64_t given_flags;
    gpupool_client *client; /* NULL until connect_to_servers has made it. */
    struct output output;
};
