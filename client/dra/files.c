#include "client/dra/files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/support/strings.h"

enum { MAX_FILE_BYTES = 65536 };

gpupool_error *file_error(const char *action, const char *path)
{
    return error_new(errno == ENOENT ? STATUS_NOT_FOUND : STATUS_INTERNAL, "cannot %s %s: %s",
                     action, path, strerror(errno));
}

gpupool_error *file_read(const char *path, char **out)
{
    FILE *stream = fopen(path, "re");
    if (!stream)
        return file_error("read", path);
    char text[MAX_FILE_BYTES + 1];
    size_t size = fread(text, 1, sizeof text, stream);
    gpupool_error *error = ferror(stream) ? file_error("read", path) : NULL;
    (void)fclose(stream);
    TRY(error);
    if (size > MAX_FILE_BYTES || memchr(text, '\0', size))
        return error_new(STATUS_INVALID_ARGUMENT, "%s is not a small file of text", path);
    *out = or_exit(strndup(text, size));
    return NULL;
}

static bool has_text(const char *path, const char *text)
{
    char *found = NULL;
    error_free(file_read(path, &found));
    bool is_same = found && strcmp(found, text) == 0;
    free(found);
    return is_same;
}

/* A container runtime reads only the names that end in .json or .yaml. */
static char *draft_path(const char *path)
{
    return text_of("%s.new", path);
}

static gpupool_error *write_draft(const char *path, const char *text, mode_t mode, bool is_durable)
{
    /* One that is left over may be read-only. */
    unlink(path);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0)
        return file_error("write", path);
    bool is_written =
        fchmod(fd, mode) == 0 && dprintf(fd, "%s", text) >= 0 && (!is_durable || fsync(fd) == 0);
    gpupool_error *error = is_written ? NULL : file_error("write", path);
    close(fd);
    return error;
}

static gpupool_error *replace(const char *path, const char *text, mode_t mode, bool is_durable)
{
    char *draft = draft_path(path);
    gpupool_error *error = write_draft(draft, text, mode, is_durable);
    if (!error && rename(draft, path) != 0)
        error = file_error("write", path);
    if (error)
        unlink(draft);
    free(draft);
    return error;
}

static gpupool_error *sync_folder_of(const char *path)
{
    char *copy = text_of("%s", path);
    int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    gpupool_error *error = fd >= 0 && fsync(fd) == 0 ? NULL : file_error("sync", path);
    if (fd >= 0)
        close(fd);
    free(copy);
    return error;
}

gpupool_error *file_write(const char *path, const char *text, mode_t mode)
{
    return has_text(path, text) ? NULL : replace(path, text, mode, false);
}

gpupool_error *file_write_durably(const char *path, const char *text, mode_t mode)
{
    TRY(replace(path, text, mode, true));
    return sync_folder_of(path);
}

gpupool_error *file_remove(const char *path)
{
    char *draft = draft_path(path);
    unlink(draft);
    free(draft);
    if (unlink(path) != 0 && errno != ENOENT && errno != ENOTDIR)
        return file_error("remove", path);
    return NULL;
}

gpupool_error *folder_make(const char *path, mode_t mode)
{
    if (mkdir(path, mode) == 0)
        return sync_folder_of(path);
    return errno == EEXIST ? NULL : file_error("make the folder", path);
}
