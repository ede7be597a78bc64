/* The files that the settings came from, and whether they have changed since. */
#pragma once

#include <linux/limits.h>

#include "common/base.h"
#include "common/error.h"

enum { MAX_SOURCES = 4 };

/* It follows links, so a swapped link is a change. All zero is a file that is not there. */
struct stamp {
    uint64_t device, inode, size, changed_at;
};

struct sources {
    struct source {
        char path[PATH_MAX];
        struct stamp when_read, last_seen;
    } items[MAX_SOURCES];
    size_t count;
};

/* The text of a file, from malloc. The file is remembered even if it cannot be read. */
gpupool_error *sources_read(struct sources *sources, const char *path, char **out);

/* Files count as changed only once they have all been still from one look to the next, so that one
 * which is being written is not read half done. */
enum sources_state { SOURCES_SAME, SOURCES_CHANGING, SOURCES_CHANGED };
enum sources_state sources_look(struct sources *sources);
