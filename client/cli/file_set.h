/* Small files that are made all or none, and never in the place of another. */
#pragma once

#include "common/base.h"
#include "common/error.h"

struct small_file {
    char *path;
    const char *text;
    bool is_private; /* Its mode is 0600. */
};

/* `folder`, unless it is NULL, is made first, with any parents that are missing. */
gpupool_error *file_set_create(const char *folder, const struct small_file *files, size_t count);
