#include "client/cli/job.h"

#include <dirent.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/cli.h"
#include "client/cli/interrupt.h"
#include "common/signals.h"

enum { STOP_POLL_MS = 50, MAX_ANCESTORS = 4096 };

/* What the guardian is told: to send a signal or, with 0, to stop the job. */
struct order {
    int signal;
    bool is_for_group; /* The terminal has sent it to this whole process group already. */
};

static int shell_status(int status)
{
    return WIFSIGNALED(status) ? EXIT_SIGNALLED + WTERMSIG(status) : WEXITSTATUS(status);
}

/* ---- The guardian's descendants ---- */

/* 0 if the process has gone. */
static pid_t parent_of(pid_t pid)
{
    char text[256];
    (void)snprintf(text, sizeof text, "/proc/%d/stat", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    (void)fclose(file);
    /* "PID (NAME) STATE PARENT ...", where the name can hold anything. */
    const char *end = strrchr(text, ')');
    return end && strlen(end) > strlen(") S ") ? (pid_t)strtol(end + strlen(") S "), NULL, 10) : 0;
}

static bool is_descendant(pid_t pid)
{
    for (int i = 0; i < MAX_ANCESTORS && pid > 1; i++)
        if ((pid = parent_of(pid)) == getpid())
            return true;
    return false;
}

/* The /proc of another PID namespace has numbers that mean other processes here. */
static bool has_own_proc(void)
{
    char self[24] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

/* A stopped process is woken, so that it can act on the signal. */
static void signal_and_wake(pid_t pid, int number)
{
    kill(pid, number);
    kill(pid, SIGCONT);
}

/* `command` is 0 once it has ended. Gives how many it reached. */
static size_t signal_all(pid_t command, int number)
{
    size_t count = command != 0;
    DIR *all = has_own_proc() ? opendir("/proc") : NULL;
    if (command)
        signal_and_wake(command, number);
    if (!all)
        return count;
    for (const struct dirent *entry; (entry = readdir(all));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid != command && is_descendant(pid)) {
            signal_and_wake(pid, number);
            count++;
        }
    }
    closedir(all);
    return count;
}

/* ---- The guardian ---- */

struct guardian {
    pid_t command; /* 0 once it has ended. */
    int status;
    int line, deaths;
    uint64_t grace;
    uint64_t kill_at; /* 0 unless the job is being stopped. */
};

static _Noreturn void become_command(char **command, pid_t guardian, const sigset_t *mask)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != guardian)
        _exit(EXIT_FAILED);
    interrupt_forget();
    signals_restore(mask);
    execvp(command[0], command);
    int cause = errno;
    output_warning(command[0], strerror(cause));
    _exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_EXECUTE);
}

static void take_order(struct guardian *guardian)
{
    struct order order = {0};
    if (recv(guardian->line, &order, sizeof order, 0) <= 0) {
        guardian->line = -1;
        if (!guardian->kill_at)
            output_warning(NULL, "gpupool run was killed, so its reservation will end; stopping "
                                 "the command");
    }
    if (order.signal) {
        if (guardian->command && !(order.is_for_group && getpgid(guardian->command) == getpgrp()))
            kill(guardian->command, order.signal);
    } else if (!guardian->kill_at) {
        guardian->kill_at = monotonic_ns() + guardian->grace;
        signal_all(guardian->command, SIGTERM);
    }
}

/* Gives whether any child is left. */
static bool reap(struct guardian *guardian)
{
    struct signalfd_siginfo death;
    pid_t pid;
    while (read(guardian->deaths, &death, sizeof death) > 0)
        continue;
    for (int status; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid == guardian->command) {
            guardian->command = 0;
            guardian->status = shell_status(status);
        }
    }
    return pid == 0;
}

/* What a command leaves behind when it ends by itself is its own affair, as under a shell. */
static void watch(struct guardian *guardian)
{
    while (reap(guardian) && (guardian->command || guardian->kill_at)) {
        struct pollfd events[] = {{.fd = guardian->line, .events = POLLIN},
                                  {.fd = guardian->deaths, .events = POLLIN}};
        if (guardian->kill_at && monotonic_ns() >= guardian->kill_at &&
            signal_all(guardian->command, SIGKILL) == 0)
            return;
        poll(events, COUNT_OF(events), guardian->kill_at ? STOP_POLL_MS : -1);
        if (events[0].revents)
            take_order(guardian);
    }
}

/* It keeps every signal blocked. */
static _Noreturn void become_guardian(char **command, struct guardian guardian,
                                      const sigset_t *mask)
{
    sigset_t deaths;
    pid_t self = getpid();
    sigemptyset(&deaths);
    sigaddset(&deaths, SIGCHLD);
    prctl(PR_SET_NAME, "job-guardian");
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 ||
        (guardian.deaths = signalfd(-1, &deaths, SFD_CLOEXEC | SFD_NONBLOCK)) < 0 ||
        (guardian.command = fork()) < 0) {
        output_warning("cannot start the command", strerror(errno));
        _exit(EXIT_CANNOT_EXECUTE);
    }
    if (guardian.command == 0)
        become_command(command, self, mask);
    watch(&guardian);
    _exit(guardian.status);
}

/* ---- This process's side ---- */

gpupool_error *job_start(char **command, uint64_t grace, struct job *out)
{
    const int awaited[] = {SIGHUP,  SIGINT,  SIGQUIT,  SIGTERM, SIGUSR1,
                           SIGUSR2, SIGALRM, SIGWINCH, SIGCHLD};
    int line[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, line) != 0)
        return error_new(STATUS_INTERNAL, "cannot start the command: %s", strerror(errno));
    /* Were it ignored, as a parent may have left it, there would be no status to wait for. */
    (void)signal(SIGCHLD, SIG_DFL);
    sigset_t mask = signals_block_all();
    if ((out->guardian = fork()) == 0) {
        close(line[0]);
        become_guardian(command, (struct guardian){.line = line[1], .grace = grace}, &mask);
    }
    gpupool_error *error = NULL;
    if (out->guardian < 0) {
        error = error_new(STATUS_INTERNAL, "cannot start the command: %s", strerror(errno));
        close(line[0]);
    }
    close(line[1]);
    out->line = line[0];
    sigemptyset(&out->awaited);
    for (size_t i = 0; i < COUNT_OF(awaited); i++) {
        sigaddset(&out->awaited, awaited[i]);
        sigaddset(&mask, awaited[i]);
    }
    /* A closed stderr is no reason to lose the job. */
    sigaddset(&mask, SIGPIPE);
    signals_restore(&mask);
    return error;
}

static void give_order(const struct job *job, struct order order)
{
    (void)send(job->line, &order, sizeof order, MSG_NOSIGNAL);
}

/* The kernel sends a terminal's signals to the group, but a hang-up to the session's leader. */
static bool is_for_group(const siginfo_t *info)
{
    if (info->si_code != SI_KERNEL || info->si_signo == SIGALRM)
        return false;
    return info->si_signo != SIGHUP || getsid(0) != getpid();
}

bool job_wait(struct job *job, uint64_t duration, int *out_status)
{
    struct timespec time = {(time_t)(duration / SECOND), (long)(duration % SECOND)};
    siginfo_t info;
    int number = sigtimedwait(&job->awaited, &info, &time), status;
    if (number > 0 && number != SIGCHLD)
        give_order(job, (struct order){number, is_for_group(&info)});
    if (waitpid(job->guardian, &status, WNOHANG) <= 0)
        return false;
    close(job->line);
    *out_status = shell_status(status);
    return true;
}

void job_stop(struct job *job)
{
    give_order(job, (struct order){0});
}
