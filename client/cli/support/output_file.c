#include "client/cli/support/output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/support/or_exit.h"
#include "common/base.h"

static void release(struct output_file *file)
{
    if (file->target)
        pending_file_end(&file->pending);
    free(file->target);
}

/* Releases the file, and gives the error that errno describes. */
static gpupool_error *fail(struct output_file *file)
{
    gpupool_error *error =
        error_new(STATUS_INTERNAL, "cannot write %s: %s", file->path, strerror(errno));
    release(file);
    return error;
}

gpupool_error *output_file_open(struct output_file *file, const char *path)
{
    struct stat old;
    bool exists = stat(path, &old) == 0;
    *file = (struct output_file){.path = path};
    if (exists && !S_ISREG(old.st_mode)) {
        file->stream = fopen(path, "we");
        if (!file->stream)
            return fail(file);
        return NULL;
    }
    if (exists && access(path, W_OK) != 0)
        return fail(file);

    /* The real file is replaced, so that a link to it stays a link. */
    if (exists)
        file->target = or_exit(realpath(path, NULL));
    else
        file->target = or_exit(strdup(path));
    if (!pending_file_begin(&file->pending, file->target, exists ? 0600 : 0666))
        return fail(file);
    if (exists)
        (void)fchmod(file->pending.fd, old.st_mode & 0777);
    /* The stream has a descriptor of its own, so that it can be closed before the file is
     * published. NFS reports a failed write only at the close. */
    int fd = fcntl(file->pending.fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return fail(file);
    file->stream = or_exit(fdopen(fd, "w"));
    return NULL;
}

gpupool_error *output_file_close(struct output_file *file, bool keep)
{
    INVARIANT(file->stream);
    bool is_whole = !ferror(file->stream);
    if (fclose(file->stream) != 0)
        is_whole = false;
    file->stream = NULL;
    if (keep && !is_whole)
        return fail(file);
    if (keep && file->target && !pending_file_replace(&file->pending))
        return fail(file);
    release(file);
    return NULL;
}
