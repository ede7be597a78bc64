/* Reads the command line, and checks it against what the command takes. */
#pragma once

#include "client/cli/support/command.h"

struct invocation {
    const struct command *command; /* NULL if none was named. */
    uint64_t given_flags;
};

/* Fills in both structs as far as it gets. An error means wrong usage. */
gpupool_error *arguments_parse(int argc, char **argv, struct options *options,
                               struct invocation *out);
