/* The files that the settings came from, and whether they have changed since. */
#pragma once

#include <linux/limits.h>

#include "common/error.h"
#include "common/file_stamp.h"

/* The config file, the certificate, its key and the client CA. */
enum { MAX_WATCHED_FILES = 4 };

struct watched_files {
    struct watched_file {
        char path[PATH_MAX];
        struct file_stamp when_read, last_seen;
    } items[MAX_WATCHED_FILES];
    size_t count;
};

/* The text of a file, from malloc. The file is remembered even if it cannot be read. */
gpupool_error *watched_files_read(struct watched_files *files, const char *path, char **out);

/* Files count as changed only once none has changed from one check to the next, so that one
 * which is being written is not read half done. */
enum watched_files_state { FILES_SAME, FILES_CHANGING, FILES_CHANGED };
enum watched_files_state watched_files_check(struct watched_files *files);
