#include "client/cli/support/file_remover.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/signals.h"

static _Noreturn void remove_when_closed(int pipe_fd, const char *path)
{
    char byte;
    if (read(pipe_fd, &byte, 1) == 0 && unlink(path) == 0)
        _exit(EXIT_SUCCESS);
    _exit(EXIT_FAILURE);
}

struct file_remover file_remover_start(const char *path)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return (struct file_remover){0};
    sigset_t previous = signals_block_all();
    pid_t pid = fork();
    if (pid == 0) {
        close(ends[1]);
        remove_when_closed(ends[0], path);
    }
    signals_restore(&previous);
    close(ends[0]);
    if (pid < 0) {
        close(ends[1]);
        return (struct file_remover){0};
    }
    /* In a group of its own, it survives a kill of this process's whole group. */
    setpgid(pid, pid);
    return (struct file_remover){pid, ends[1]};
}

void file_remover_cancel(struct file_remover *remover)
{
    if (!remover->pid)
        return;
    kill(remover->pid, SIGKILL);
    waitpid(remover->pid, NULL, 0);
    close(remover->pipe_fd);
    *remover = (struct file_remover){0};
}
