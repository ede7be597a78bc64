/* A file that is still being written, and of which nothing stays if the program dies.
 *
 * It has no name until it is published. A file system such as NFS cannot do that, so there the file
 * has a hidden name, and a file_remover watches over it. A function that gives false sets errno. */
#pragma once

#include <stdbool.h>

#include "client/cli/support/file_remover.h"

struct pending_file {
    int fd;
    const char *path;  /* Where it will be published. The caller owns the string. */
    char *hidden_path; /* NULL while it has no name. */
    struct file_remover remover;
};

/* Call pending_file_end even if this fails. The umask applies to the mode. */
bool pending_file_begin(struct pending_file *pending, const char *path, mode_t mode);

/* Gives the file its path, unless something has that path already. */
bool pending_file_publish(struct pending_file *pending);

/* Gives the file its path, and replaces any file that had it. */
bool pending_file_replace(struct pending_file *pending);

/* Closes the file. If it was not published, it is gone. */
void pending_file_end(struct pending_file *pending);
