#include "client/cli/new_file.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/table.h"

static const char *volatile unfinished;

static void remove_and_die(int number)
{
    if (unfinished)
        unlink(unfinished);
    (void)raise(number);
}

static gpupool_error *finish(struct new_file *file, bool succeeded)
{
    gpupool_error *error =
        succeeded ? NULL
                  : error_new(STATUS_INTERNAL, "cannot write %s: %s", file->path, strerror(errno));
    if (unfinished)
        unlink(unfinished);
    unfinished = NULL;
    free(file->temporary);
    free(file->target);
    return error;
}

gpupool_error *new_file_open(struct new_file *file, const char *path)
{
    struct stat old;
    bool exists = stat(path, &old) == 0;
    *file = (struct new_file){.path = path};
    if (exists && !S_ISREG(old.st_mode))
        return (file->stream = fopen(path, "we")) ? NULL : finish(file, false);

    /* Beside the real file, so that a link to it stays a link. */
    file->target = or_exit(exists ? realpath(path, NULL) : strdup(path));
    if (asprintf(&file->temporary, "%s.partial-XXXXXX", file->target) < 0)
        or_exit(NULL);
    const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaction(signals[i],
                  &(struct sigaction){.sa_handler = remove_and_die, .sa_flags = (int)SA_RESETHAND},
                  NULL);
    int fd = mkstemp(file->temporary);
    if (fd < 0)
        return finish(file, false);
    unfinished = file->temporary;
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
        unfinished = NULL;
    return finish(file, is_whole || !keep);
}
