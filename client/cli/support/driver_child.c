#include "client/cli/support/driver_child.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* A driver that has to wake many GPUs is slow to start. */
enum { DRIVER_TIMEOUT_MS = 60000 };

gpupool_error *ask_driver_in_child(void (*ask)(void *answer), void *answer, size_t size)
{
    int channel[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel) != 0)
        return error_new(STATUS_INTERNAL, "cannot ask the CUDA driver: %s", strerror(errno));
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        ask(answer);
        bool is_sent = send(channel[1], answer, size, 0) >= 0;
        _exit(is_sent ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    close(channel[1]);
    poll(&(struct pollfd){.fd = channel[0], .events = POLLIN}, 1, DRIVER_TIMEOUT_MS);
    bool has_answer = recv(channel[0], answer, size, MSG_DONTWAIT) > 0;
    close(channel[0]);
    if (child > 0) {
        kill(child, SIGKILL);
        /* A child that is stuck in the driver may not die even of SIGKILL. */
        waitpid(child, NULL, has_answer ? 0 : WNOHANG);
    }
    if (!has_answer)
        return error_new(STATUS_DEVICE_FAILED, "the CUDA driver gave no answer");
    return NULL;
}
