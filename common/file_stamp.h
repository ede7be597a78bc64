/* What tells one version of a file from the next, without reading it. */
#pragma once

#include <string.h>
#include <sys/stat.h>

#include "common/base.h"

/* All zero stands for a file that is not there. */
struct file_stamp {
    uint64_t device, inode, size, changed_at;
};

static inline struct file_stamp file_stamp_of(const struct stat *file)
{
    uint64_t changed_at = (uint64_t)file->st_ctim.tv_sec * SECOND + (uint64_t)file->st_ctim.tv_nsec;
    return (struct file_stamp){file->st_dev, file->st_ino, (uint64_t)file->st_size, changed_at};
}

static inline bool file_stamp_equals(struct file_stamp a, struct file_stamp b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}
