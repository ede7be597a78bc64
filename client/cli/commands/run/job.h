/* How the guardian starts, watches and stops the job, which is the command and all that it starts.
 *
 * The guardian adopts the command's orphans, and stops them all if the launcher is killed. The
 * command stays in the launcher's process group, so that a terminal works as usual. The guardian
 * moves to a process session of its own, where nothing that suspends or kills that group reaches
 * it. */
#pragma once

#include "client/cli/commands/run/launcher.h"
#include "client/cli/commands/run/signal_probe.h"
#include "common/error.h"

struct job {
    pid_t command; /* 0 once it has ended. */
    int status;    /* Then, as from waitpid. */
    pid_t group;   /* The launcher's process group. */
    int channel;   /* To the launcher. -1 once that has died. */
    int deaths;    /* A signalfd for SIGCHLD. */
    struct signal_probe probe;
    struct sent_signal shared; /* The last one that the command got straight from its sender. */
    uint64_t grace;            /* The time from SIGTERM to SIGKILL in a stop. */
    uint64_t kill_at;          /* 0 unless the job is being stopped. */
};

/* For the time before the start. It fails once the launcher has cancelled the run, or died. */
gpupool_error *job_check(const struct launcher *launcher);

/* The same after a wait of up to `duration`. Only here can Ctrl-Z suspend the guardian. */
gpupool_error *job_delay(const struct launcher *launcher, uint64_t duration);

gpupool_error *job_start(const struct launcher *launcher, char **command, uint64_t grace,
                         struct job *out);

/* Waits for up to `duration`, and passes on any signal from the launcher. Gives true once the job
 * has ended. */
bool job_wait(struct job *job, uint64_t duration);

/* Sends SIGTERM to the command and its descendants. After the grace, job_wait sends SIGKILL. */
void job_stop(struct job *job);
