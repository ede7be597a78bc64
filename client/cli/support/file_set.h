/* Creates a set of small files, either all of them or none. It never replaces a file. */
#pragma once

#include <stddef.h>

#include "common/error.h"

struct small_file {
    char *path;
    const char *text;
    bool is_private; /* Its mode is 0600. */
};

/* Unless `folder` is NULL, that is created first, with any parents that are missing. */
gpupool_error *file_set_create(const char *folder, const struct small_file *files, size_t count);
