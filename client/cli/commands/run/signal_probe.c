#include "client/cli/commands/run/signal_probe.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WAKE_INTERVAL_MS = 100 };

static _Noreturn void answer_questions(int channel, char *command)
{
    /* `pkill -f` is to find this process by the job's words, and not by those of gpupool run. */
    memset(program_invocation_name, ' ', (size_t)(command - program_invocation_name));
    prctl(PR_SET_NAME, "job-witness");
    struct sent_signal sent;
    while (recv(channel, &sent, sizeof sent, 0) > 0) {
        bool has_arrived = await_same_signal(sent);
        (void)send(channel, &has_arrived, sizeof has_arrived, MSG_NOSIGNAL);
    }
    _exit(0);
}

bool signal_probe_start(struct signal_probe *probe, char *command)
{
    INVARIANT(!probe->pid && is_signal_blocked(SIGTERM));
    int channel[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel) != 0)
        return false;
    pid_t pid = fork();
    if (pid == 0) {
        close(channel[0]);
        answer_questions(channel[1], command);
    }
    close(channel[1]);
    if (pid < 0)
        close(channel[0]);
    else
        *probe = (struct signal_probe){pid, channel[0]};
    return pid > 0;
}

bool signal_probe_got(const struct signal_probe *probe, struct sent_signal sent)
{
    bool has_arrived = false;
    if (!probe->pid)
        return false;
    (void)send(probe->channel, &sent, sizeof sent, MSG_NOSIGNAL);
    /* SIGSTOP to the job's group stops the probe too, and may come at any moment. So the probe is
     * woken again and again until it has answered. */
    struct pollfd answer = {.fd = probe->channel, .events = POLLIN};
    do {
        kill(probe->pid, SIGCONT);
    } while (poll(&answer, 1, WAKE_INTERVAL_MS) == 0);
    (void)recv(probe->channel, &has_arrived, sizeof has_arrived, 0);
    return has_arrived;
}

void signal_probe_end(struct signal_probe *probe)
{
    if (!probe->pid)
        return;
    kill(probe->pid, SIGKILL);
    waitpid(probe->pid, NULL, 0);
    close(probe->channel);
    probe->pid = 0;
}
