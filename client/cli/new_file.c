#include "client/cli/new_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/interrupt.h"
#include "client/cli/table.h"
#include "common/signals.h"

static gpupool_error *finish(struct new_file *file, bool succeeded)
{
    gpupool_error *error =
        succeeded ? NULL
                  : error_new(STATUS_INTERNAL, "cannot write %s: %s", file->path, strerror(errno));
    if (file->is_unfinished)
        unlink(file->temporary);
    interrupt_set_unfinished(NULL);
    free(file->temporary);
    free(file->target);
    return error;
}

static int folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash - path) + 1 : 0;
}

gpupool_error *new_file_open(struct new_file *file, const char *path)
{
    struct stat old;
    bool exists = stat(path, &old) == 0;
    *file = (struct new_file){.path = path};
    if (exists && !S_ISREG(old.st_mode))
        return (file->stream = fopen(path, "we")) ? NULL : finish(file, false);
    if (exists && access(path, W_OK) != 0)
        return finish(file, false);

    /* Beside the real file, so that a link to it stays a link. */
    file->target = or_exit(exists ? realpath(path, NULL) : strdup(path));
    file->temporary =
        text_of("%.*s.gpupool-partial-XXXXXX", folder_length(file->target), file->target);
    sigset_t previous = signals_block_all();
    int fd = mkstemp(file->temporary);
    if ((file->is_unfinished = fd >= 0))
        interrupt_set_unfinished(file->temporary);
    signals_restore(&previous);
    if (fd < 0)
        return finish(file, false);
    mode_t mask = umask(0);
    umask(mask);
    (void)fchmod(fd, exists ? old.st_mode & 0777 : 0666 & ~mask);
    file->stream = or_exit(fdopen(fd, "w"));
    return NULL;
}

gpupool_error *new_file_close(struct new_file *file, bool keep)
{
    bool is_whole = !ferror(file->stream);
    is_whole &= fclose(file->stream) == 0;
    if (keep && is_whole && file->target && (is_whole = rename(file->temporary, file->target) == 0))
        file->is_unfinished = false;
    return finish(file, is_whole || !keep);
}
