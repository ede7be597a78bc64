/* Tells a process's claims from the token files that it has mounted. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "client/dra/spelling.h"

/* A folder as mountinfo shows it in any mount namespace. A pod chooses the end of a subPath, so
 * only a whole path on the same file system proves anything. */
struct mount_source {
    char device[32];
    char path[PATH_MAX];
};

gpupool_error *mount_source_of(const char *folder, struct mount_source *out);

enum { MAX_MOUNTED_CLAIMS = 16 };

struct mounted_claims {
    char uids[MAX_MOUNTED_CLAIMS][UID_BYTES];
    size_t count;
};

/* False if /proc does not show that process. */
bool mounts_find_claims(const struct mount_source *claims_folder, pid_t pid,
                        struct mounted_claims *out);
