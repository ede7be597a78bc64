#include "server/config/watched_files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/text.h"
#include "server/base/ini_file.h"

/* The TLS files have the same limit as the config file. */
#define MAX_FILE_BYTES MAX_INI_BYTES

/* It follows links, so a link that now leads elsewhere is a change. */
static struct file_stamp stamp_at(const char *path)
{
    struct stat file;
    if (stat(path, &file) != 0)
        return (struct file_stamp){0};
    return file_stamp_of(&file);
}

static gpupool_error *unreadable(const char *path, const char *cause)
{
    return error_new(STATUS_INVALID_ARGUMENT, "cannot read %s: %s", path, cause);
}

static gpupool_error *read_text(int fd, const char *path, char **out)
{
    struct stat file;
    if (fstat(fd, &file) != 0)
        return unreadable(path, strerror(errno));
    /* A pipe could not be read again, and could hold the daemon up. */
    if (!S_ISREG(file.st_mode))
        return unreadable(path, "it is not a regular file");
    size_t size = (size_t)file.st_size;
    if (size > MAX_FILE_BYTES)
        return unreadable(path, "it is larger than 4MiB");
    char *text = calloc(size + 1, 1);
    if (!text)
        return error_no_memory();
    ssize_t count = read(fd, text, size);
    const char *fault = NULL;
    if (count < 0)
        fault = strerror(errno);
    else if ((size_t)count != size)
        fault = "it changed as it was read";
    else if (strlen(text) != size)
        fault = "it is binary or UTF-16, and must be UTF-8 text";
    if (fault) {
        free(text);
        return unreadable(path, fault);
    }
    *out = text;
    return NULL;
}

gpupool_error *watched_files_read(struct watched_files *files, const char *path, char **out)
{
    INVARIANT(files->count < MAX_WATCHED_FILES);
    struct watched_file *file = &files->items[files->count++];
    text_copy(file->path, sizeof file->path, path);
    file->when_read = stamp_at(path);
    file->last_seen = file->when_read;

    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return unreadable(path, strerror(errno));
    gpupool_error *error = read_text(fd, path, out);
    close(fd);
    return error;
}

enum watched_files_state watched_files_check(struct watched_files *files)
{
    bool has_changed = false, is_changing = false;
    for (size_t i = 0; i < files->count; i++) {
        struct watched_file *file = &files->items[i];
        struct file_stamp now = stamp_at(file->path);
        if (!file_stamp_equals(now, file->when_read))
            has_changed = true;
        if (!file_stamp_equals(now, file->last_seen))
            is_changing = true;
        file->last_seen = now;
    }
    if (!has_changed)
        return FILES_SAME;
    return is_changing ? FILES_CHANGING : FILES_CHANGED;
}
