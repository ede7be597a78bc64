#include "client/cli/file_set.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/cli.h"
#include "common/signals.h"

static gpupool_error *cannot_make(const char *path)
{
    if (errno == EEXIST)
        return error_new(STATUS_INVALID_ARGUMENT, "%s exists already, so nothing was written",
                         path);
    return error_new(STATUS_INTERNAL, "cannot make %s: %s", path, strerror(errno));
}

static gpupool_error *make_folders(const char *folder, struct words *made)
{
    gpupool_error *error = NULL;
    for (const char *end = folder; *end && !error;) {
        end = strchrnul(end + 1, '/');
        char *path = or_exit(strndup(folder, (size_t)(end - folder)));
        if (mkdir(path, 0755) == 0) {
            words_add(made, path);
            continue;
        }
        if (errno != EEXIST)
            error = cannot_make(path);
        free(path);
    }
    return error;
}

static gpupool_error *make_file(const struct small_file *file, struct words *made)
{
    int fd =
        open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, file->is_private ? 0600 : 0644);
    if (fd < 0)
        return cannot_make(file->path);
    words_add(made, or_exit(strdup(file->path)));
    gpupool_error *error =
        dprintf(fd, "%s", file->text) < 0 || fsync(fd) != 0 ? cannot_make(file->path) : NULL;
    close(fd);
    return error;
}

gpupool_error *file_set_create(const char *folder, const struct small_file *files, size_t count)
{
    struct words made = {0};
    /* A signal waits until there are all of the files or none. */
    sigset_t previous = signals_block_all();
    gpupool_error *error = folder ? make_folders(folder, &made) : NULL;
    for (size_t i = 0; i < count && !error; i++)
        error = make_file(&files[i], &made);
    for (size_t i = made.count; i-- > 0;) {
        if (error)
            (void)remove(made.items[i]);
        free(made.items[i]);
    }
    signals_restore(&previous);
    free(made.items);
    return error;
}
