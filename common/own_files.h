/* Finds what was installed with the running program, wherever that tree now is. */
#pragma once

#include <linux/limits.h>

#include "common/error.h"

/* The absolute path of a file or folder that must exist, given from the program's folder. */
gpupool_error *own_file_find(const char *relative, char out[PATH_MAX]);
