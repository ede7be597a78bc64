#include "client/cli/commands/run/job.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/commands/run/descendants.h"
#include "client/cli/support/output.h"
#include "common/signals.h"

/* ---- Starting ---- */

gpupool_error *job_check(const struct launcher *launcher)
{
    if (poll(&(struct pollfd){.fd = launcher->channel, .events = POLLIN}, 1, 0) > 0)
        return error_new(STATUS_CANCELLED, "interrupted");
    return NULL;
}

gpupool_error *job_delay(const struct launcher *launcher, uint64_t duration)
{
    /* A run that is suspended while it waits for room should not go on to take that room. */
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGTSTP);
    ppoll(&(struct pollfd){.fd = launcher->channel, .events = POLLIN}, 1,
          &(struct timespec){(time_t)(duration / SECOND), (long)(duration % SECOND)}, &blocked);
    return job_check(launcher);
}

/* For a Ctrl-Z that came before there was a command. */
static void pass_on_suspension(pid_t command)
{
    INVARIANT(command > 0);
    sigset_t pending;
    if (sigpending(&pending) == 0 && sigismember(&pending, SIGTSTP))
        kill(command, SIGTSTP);
}

/* The child waits for a byte on the pipe `gate`. That comes once the signal probe runs and the
 * guardian has left the process group. */
static _Noreturn void become_command(char **command, pid_t guardian, int gate, const sigset_t *mask)
{
    char byte;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != guardian || read(gate, &byte, 1) != 1)
        _exit(EXIT_FAILED);
    signals_restore(mask);
    execvp(command[0], command);
    int cause = errno;
    output_warning(command[0], strerror(cause));
    _exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE);
}

static bool spawn(struct job *job, const struct launcher *launcher, char **command,
                  const int gate[2])
{
    sigset_t deaths;
    pid_t self = getpid();
    sigemptyset(&deaths);
    sigaddset(&deaths, SIGCHLD);
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        return false;
    job->deaths = signalfd(-1, &deaths, SFD_CLOEXEC | SFD_NONBLOCK);
    if (job->deaths < 0)
        return false;
    job->command = fork();
    if (job->command < 0)
        return false;
    if (job->command == 0)
        become_command(command, self, gate[0], &launcher->mask);
    pass_on_suspension(job->command);
    if (!signal_probe_start(&job->probe, command[0]) || setsid() < 0)
        return false;
    return write(gate[1], "", 1) == 1;
}

gpupool_error *job_start(const struct launcher *launcher, char **command, uint64_t grace,
                         struct job *out)
{
    INVARIANT(is_signal_blocked(SIGCHLD)); /* Otherwise the signalfd would miss it. */
    int gate[2] = {-1, -1};
    gpupool_error *error = NULL;
    *out = (struct job){.group = getpgrp(), .channel = launcher->channel, .grace = grace};
    (void)send(launcher->channel, "", 1, MSG_NOSIGNAL);
    if (pipe2(gate, O_CLOEXEC) != 0 || !spawn(out, launcher, command, gate))
        error = error_new(STATUS_INTERNAL, "cannot start the command: %s", strerror(errno));
    close(gate[0]);
    close(gate[1]);
    return error;
}

/* ---- Watching ---- */

void job_stop(struct job *job)
{
    if (job->kill_at)
        return;
    job->kill_at = monotonic_ns() + job->grace;
    signal_probe_end(&job->probe);
    signal_descendants(job->command, SIGTERM);
}

/* Whether the sender of a signal that the launcher has got sent it to the command as well. */
static bool was_shared(struct job *job, struct sent_signal sent)
{
    INVARIANT(job->command > 0 && sent.number > 0);
    /* Signals in quick succession can merge at the probe and not at the launcher. */
    if (sent.number == job->shared.number && sent.sender == job->shared.sender &&
        sent.taken_at < job->shared.taken_at + SIGNAL_SPREAD)
        return true;
    if (!signal_probe_got(&job->probe, sent))
        return false;
    /* A command that has left the group is reached only by what reaches the guardian too. */
    if (getpgid(job->command) != job->group && !await_same_signal(sent))
        return false;
    job->shared = sent;
    return true;
}

static void read_from_launcher(struct job *job)
{
    struct sent_signal sent = {0};
    if (recv(job->channel, &sent, sizeof sent, 0) <= 0) {
        job->channel = -1;
        if (!job->kill_at)
            output_warning(NULL, "gpupool run was killed, so its reservation will end; stopping "
                                 "the command");
    }
    if (!sent.number)
        job_stop(job);
    else if (job->command && !was_shared(job, sent))
        kill(job->command, sent.number);
}

/* Collects the children that have ended, and gives whether any other is left. */
static bool reap(struct job *job)
{
    struct signalfd_siginfo death;
    while (read(job->deaths, &death, sizeof death) > 0)
        continue;
    for (;;) {
        int status;
        pid_t pid = waitpid(-1, &status, WNOHANG);
        if (pid <= 0)
            return pid == 0;
        if (pid == job->probe.pid)
            job->probe.pid = 0;
        if (pid == job->command) {
            job->command = 0;
            job->status = status;
        }
    }
}

/* A job that is being stopped ends with its last process. Any other ends with its command, and what
 * that leaves running stays, as under a shell. */
static bool has_ended(struct job *job)
{
    if (!reap(job))
        return true;
    if (!job->kill_at)
        return !job->command;
    if (monotonic_ns() < job->kill_at)
        return false;
    return signal_descendants(job->command, SIGKILL) == 0;
}

bool job_wait(struct job *job, uint64_t duration)
{
    struct pollfd events[] = {{.fd = job->channel, .events = POLLIN},
                              {.fd = job->deaths, .events = POLLIN}};
    poll(events, COUNT_OF(events), (int)(duration / MILLISECOND));
    if (events[0].revents)
        read_from_launcher(job);
    if (!has_ended(job))
        return false;
    INVARIANT(job->command == 0);
    signal_probe_end(&job->probe);
    return true;
}
