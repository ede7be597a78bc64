#include "common/own_files.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

gpupool_error *own_file_find(const char *relative, char out[PATH_MAX])
{
    char program[PATH_MAX], path[2 * PATH_MAX];
    if (!realpath("/proc/self/exe", program))
        return error_new(STATUS_NOT_FOUND, "cannot follow /proc/self/exe: %s", strerror(errno));
    (void)snprintf(path, sizeof path, "%s/%s", dirname(program), relative);
    if (!realpath(path, out))
        return error_new(STATUS_NOT_FOUND, "the installation lacks %s: %s", path, strerror(errno));
    return NULL;
}
