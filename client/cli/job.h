/* A command and all that it starts, which cannot outlive this process.
 *
 * A killed process cannot clean up, and the kernel would tell only its own child. So a guardian
 * process stands between the two. It adopts the command's orphans, and stops them all when its line
 * to this process closes. All three stay in one process group, so a terminal works as ever. */
#pragma once

#include <signal.h>

#include "common/base.h"
#include "common/error.h"

/* As shells have them. */
enum { EXIT_CANNOT_EXECUTE = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNALLED = 128 };

struct job {
    pid_t guardian;
    int line;
    sigset_t awaited;
};

/* `grace` is the time from SIGTERM to SIGKILL in a stop. From here on, this thread takes the
 * signals that are meant for the command only in job_wait. */
gpupool_error *job_start(char **command, uint64_t grace, struct job *out);

/* Forwards signals for up to `duration`. True once the job has ended, with a shell's status. */
bool job_wait(struct job *job, uint64_t duration, int *out_status);

/* Starts to stop the command and its descendants. */
void job_stop(struct job *job);
