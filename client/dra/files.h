/* Small files, which appear whole or not at all. Only one thread at a time writes. */
#pragma once

#include <sys/types.h>

#include "common/error.h"

/* The text is from malloc. GPUPOOL_NOT_FOUND if there is no such file. */
gpupool_error *file_read(const char *path, char **out);

/* A file that has this text already is left alone, since a container may have it mounted. */
gpupool_error *file_write(const char *path, const char *text, mode_t mode);

/* The same, and it outlasts a loss of power. */
gpupool_error *file_write_durably(const char *path, const char *text, mode_t mode);

/* Also removes what an interrupted write has left. It succeeds if there is nothing. */
gpupool_error *file_remove(const char *path);

/* It succeeds if the folder is there. */
gpupool_error *folder_make(const char *path, mode_t mode);

/* With errno as the cause. */
gpupool_error *file_error(const char *action, const char *path);
