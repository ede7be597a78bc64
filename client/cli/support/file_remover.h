/* A child process that removes a file if this process dies, even of SIGKILL. */
#pragma once

#include <sys/types.h>

/* All zero is none. */
struct file_remover {
    pid_t pid;
    int pipe_fd; /* Nothing is written to it. The child acts when it closes. */
};

/* Call it before the file is made. It gives none if no process can be started. */
struct file_remover file_remover_start(const char *path);

/* Ends the child, and leaves the file as it is. */
void file_remover_cancel(struct file_remover *remover);
