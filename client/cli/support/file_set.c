#include "client/cli/support/file_set.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/support/or_exit.h"
#include "client/cli/support/pending_file.h"
#include "client/cli/support/words.h"
#include "common/signals.h"

static gpupool_error *cannot_make(const char *path)
{
    if (errno == EEXIST)
        return error_new(STATUS_INVALID_ARGUMENT, "%s exists already, so nothing was written",
                         path);
    return error_new(STATUS_INTERNAL, "cannot make %s: %s", path, strerror(errno));
}

/* This and make_files add the path of all that they create to `made`. */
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

static gpupool_error *write_pending(const struct small_file *file, struct pending_file *pending)
{
    bool is_written = pending_file_begin(pending, file->path, file->is_private ? 0600 : 0644) &&
                      dprintf(pending->fd, "%s", file->text) >= 0 && fsync(pending->fd) == 0;
    if (!is_written)
        return cannot_make(file->path);
    return NULL;
}

/* No file gets its name until all are written, so even SIGKILL can hardly leave only some. */
static gpupool_error *make_files(const struct small_file *files, size_t count, struct words *made)
{
    struct pending_file *pending = or_exit(calloc(count, sizeof *pending));
    gpupool_error *error = NULL;
    size_t begun = 0;
    for (; begun < count && !error; begun++)
        error = write_pending(&files[begun], &pending[begun]);
    for (size_t i = 0; i < count && !error; i++) {
        if (pending_file_publish(&pending[i]))
            words_add(made, or_exit(strdup(files[i].path)));
        else
            error = cannot_make(files[i].path);
    }
    while (begun)
        pending_file_end(&pending[--begun]);
    free(pending);
    return error;
}

gpupool_error *file_set_create(const char *folder, const struct small_file *files, size_t count)
{
    struct words made = {0};
    gpupool_error *error = NULL;
    /* A signal waits until there are all of the files or none. */
    sigset_t previous = signals_block_all();
    if (folder)
        error = make_folders(folder, &made);
    if (!error)
        error = make_files(files, count, &made);
    for (size_t i = made.count; error && i > 0; i--)
        (void)remove(made.items[i - 1]);
    signals_restore(&previous);
    words_free_all(&made);
    return error;
}
