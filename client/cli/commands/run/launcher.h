/* The process that the caller of gpupool run started. To that caller it behaves as the job would:
 * it is suspended and resumed with the job, it passes signals on, and it ends as the job ended. Its
 * child, the guardian, does all the other work. */
#pragma once

#include <signal.h>

/* What the guardian knows of the launcher. */
struct launcher {
    /* The launcher sends a struct sent_signal for each signal that it gets. The number 0 cancels
     * the run. The guardian sends one byte, as the job starts. The channel closes if the launcher
     * is killed. */
    int channel;
    sigset_t mask; /* The signal mask with which the program was started. */
};

/* Call it before any thread is started. It returns only in the guardian, where every signal is then
 * blocked. */
struct launcher launcher_fork_guardian(void);
