#include "client/cli/commands/run/launcher.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/commands/run/descendants.h"
#include "client/cli/commands/run/sent_signal.h"
#include "client/cli/support/interrupt.h"
#include "client/cli/support/output.h"
#include "common/signals.h"

/* How long the guardian gets to give back what it has reserved. Its server may hang. */
enum { RELEASE_TIMEOUT_MS = 1000 };

static const int passed_on[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM,
                                SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH};

static _Noreturn void die_of(int number)
{
    interrupt_note(number);
    interrupt_end();
    _exit(EXIT_FAILED);
}

static void send_to_guardian(int channel, struct sent_signal sent)
{
    (void)send(channel, &sent, sizeof sent, MSG_NOSIGNAL);
}

static bool has_job_started(int channel)
{
    char byte;
    return recv(channel, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 1;
}

static bool is_fatal(int number)
{
    struct sigaction action;
    return number != SIGWINCH && sigaction(number, NULL, &action) == 0 &&
           action.sa_handler != SIG_IGN;
}

/* For a signal that comes before there is a job to pass it to. */
static _Noreturn void cancel_run(pid_t guardian, int channel, int number)
{
    send_to_guardian(channel, (struct sent_signal){0});
    /* This waits for the channel to close, as it does when the guardian ends. */
    poll(&(struct pollfd){.fd = channel}, 1, RELEASE_TIMEOUT_MS);
    kill(guardian, SIGKILL);
    waitpid(guardian, NULL, 0);
    die_of(number);
}

/* All that the launcher does after the fork. It ends as the guardian ends. */
static _Noreturn void relay_signals(pid_t guardian, int channel, sigset_t mask)
{
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&awaited, passed_on[i]);
    sigorset(&mask, &mask, &awaited);
    sigaddset(&mask, SIGPIPE);
    signals_restore(&mask);

    int status = 0;
    while (waitpid(guardian, &status, WNOHANG) == 0) {
        siginfo_t info;
        int number = sigwaitinfo(&awaited, &info);
        if (number < 0 || number == SIGCHLD)
            continue;
        if (has_job_started(channel))
            send_to_guardian(channel, sent_signal_of(&info));
        else if (is_fatal(number))
            cancel_run(guardian, channel, number);
    }
    if (WIFSIGNALED(status))
        die_of(WTERMSIG(status));
    _exit(WEXITSTATUS(status));
}

struct launcher launcher_fork_guardian(void)
{
    int channel[2];
    pid_t guardian = -1;
    /* A parent may have left SIGCHLD ignored, and then there would be no status to wait for. */
    (void)signal(SIGCHLD, SIG_DFL);
    sigset_t mask = signals_block_all();
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channel) == 0)
        guardian = fork();
    if (guardian < 0) {
        output_warning("cannot start the command", strerror(errno));
        _exit(EXIT_CANNOT_EXECUTE);
    }
    if (guardian > 0) {
        close(channel[1]);
        relay_signals(guardian, channel[0], mask);
    }
    close(channel[0]);
    prctl(PR_SET_NAME, GUARDIAN_NAME);
    return (struct launcher){channel[1], mask};
}
