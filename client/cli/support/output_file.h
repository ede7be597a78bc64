/* A file that the user has asked a command to write. It appears whole or not at all. */
#pragma once

#include <stdio.h>

#include "client/cli/support/pending_file.h"
#include "common/error.h"

struct output_file {
    FILE *stream;
    const char *path;
    /* The path with its links resolved. NULL for a pipe or a device, which is written directly. */
    char *target;
    struct pending_file pending;
};

/* After a failure there is nothing to close. */
gpupool_error *output_file_open(struct output_file *file, const char *path);

/* With `keep`, the new file replaces whatever was at the path. Otherwise that stays as it was. */
gpupool_error *output_file_close(struct output_file *file, bool keep);
