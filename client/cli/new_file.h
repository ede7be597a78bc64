/* A file that appears whole or not at all. */
#pragma once

#include <stdio.h>

#include "common/error.h"

struct new_file {
    FILE *stream;
    const char *path;
    char *target,
        *temporary; /* NULL where the path is a pipe or a device, which is just written. */
    bool is_unfinished;
};

gpupool_error *new_file_open(struct new_file *file, const char *path);

/* With `keep` it takes the path's place. Otherwise whatever was there stays. */
gpupool_error *new_file_close(struct new_file *file, bool keep);
