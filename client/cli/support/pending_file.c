#include "client/cli/support/pending_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/support/strings.h"
#include "common/base.h"
#include "common/random.h"

/* The path of `name` in the folder that holds `path`, from malloc. */
static char *beside(const char *path, const char *name)
{
    const char *slash = strrchr(path, '/');
    if (!slash)
        return text_of("%s", name);
    return text_of("%.*s/%s", (int)(slash - path), path, name);
}

static void choose_hidden_path(struct pending_file *pending)
{
    INVARIANT(!pending->hidden_path);
    char name[40];
    (void)snprintf(name, sizeof name, ".gpupool-partial-%016" PRIx64, random_u64());
    pending->hidden_path = beside(pending->path, name);
    pending->remover = file_remover_start(pending->hidden_path);
}

static bool link_nameless(const struct pending_file *pending, const char *path)
{
    char self[32];
    (void)snprintf(self, sizeof self, "/proc/self/fd/%d", pending->fd);
    return linkat(AT_FDCWD, self, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

bool pending_file_begin(struct pending_file *pending, const char *path, mode_t mode)
{
    *pending = (struct pending_file){.fd = -1, .path = path};
    char *folder = beside(path, ".");
    if (access("/proc/self/fd", X_OK) == 0)
        pending->fd = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    free(folder);
    if (pending->fd < 0) {
        choose_hidden_path(pending);
        pending->fd = open(pending->hidden_path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    }
    return pending->fd >= 0;
}

bool pending_file_publish(struct pending_file *pending)
{
    INVARIANT(pending->fd >= 0);
    struct stat other;
    if (!pending->hidden_path)
        return link_nameless(pending, pending->path);
    if (link(pending->hidden_path, pending->path) == 0)
        return true;
    /* Some file systems have no links. */
    if (lstat(pending->path, &other) != 0)
        return pending_file_replace(pending);
    errno = EEXIST;
    return false;
}

bool pending_file_replace(struct pending_file *pending)
{
    INVARIANT(pending->fd >= 0);
    if (!pending->hidden_path) {
        if (link_nameless(pending, pending->path))
            return true;
        /* Only rename replaces a file, and it needs a name to start from. */
        choose_hidden_path(pending);
        if (!link_nameless(pending, pending->hidden_path))
            return false;
    }
    return rename(pending->hidden_path, pending->path) == 0;
}

void pending_file_end(struct pending_file *pending)
{
    if (pending->fd >= 0)
        close(pending->fd);
    if (pending->hidden_path)
        unlink(pending->hidden_path);
    file_remover_cancel(&pending->remover);
    free(pending->hidden_path);
}
