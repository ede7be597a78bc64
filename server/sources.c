#include "server/sources.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/text.h"

#define MAX_FILE_BYTES (4 * MIB)

static struct stamp stamp_of(const char *path)
{
    struct stat file;
    if (stat(path, &file) != 0)
        return (struct stamp){0};
    return (struct stamp){file.st_dev, file.st_ino, (uint64_t)file.st_size,
                          (uint64_t)file.st_ctim.tv_sec * SECOND + (uint64_t)file.st_ctim.tv_nsec};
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
    const char *fault = count < 0               ? strerror(errno)
                        : (size_t)count != size ? "it changed as it was read"
                        : strlen(text) != size  ? "it is binary or UTF-16, and must be UTF-8 text"
                                                : NULL;
    if (fault) {
        free(text);
        return unreadable(path, fault);
    }
    *out = text;
    return NULL;
}

gpupool_error *sources_read(struct sources *sources, const char *path, char **out)
{
    struct source *source = &sources->items[sources->count++];
    text_copy(source->path, sizeof source->path, path);
    source->when_read = source->last_seen = stamp_of(path);

    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return unreadable(path, strerror(errno));
    gpupool_error *error = read_text(fd, path, out);
    close(fd);
    return error;
}

enum sources_state sources_look(struct sources *sources)
{
    bool has_changed = false, is_still = true;
    for (size_t i = 0; i < sources->count; i++) {
        struct source *source = &sources->items[i];
        struct stamp now = stamp_of(source->path);
        has_changed |= memcmp(&now, &source->when_read, sizeof now) != 0;
        is_still &= memcmp(&now, &source->last_seen, sizeof now) == 0;
        source->last_seen = now;
    }
    return !has_changed ? SOURCES_SAME : is_still ? SOURCES_CHANGED : SOURCES_CHANGING;
}
