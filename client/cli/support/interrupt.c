#include "client/cli/support/interrupt.h"

#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/base.h"

enum { UNDO_TIMEOUT_SECONDS = 3 };

/* The number of the first signal, or 0. */
static volatile sig_atomic_t caught;

static void die(void)
{
    sigset_t only;
    sigaction(caught, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    sigemptyset(&only);
    sigaddset(&only, caught);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    (void)raise(caught);
    /* The first process of a container does not die of its own signals. */
    _exit(128 + caught);
}

static void on_signal(int number)
{
    /* One broken pipe can fail several writes. */
    if (caught && number == SIGPIPE)
        return;
    if (caught)
        die();
    caught = number;
    alarm(UNDO_TIMEOUT_SECONDS);
}

void interrupt_catch(void)
{
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGALRM};
    struct sigaction action = {.sa_handler = on_signal}, before;
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        if (sigaction(signals[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, NULL);
}

void interrupt_note(int number)
{
    INVARIANT(number > 0);
    /* A core dump of this process would replace the child's. */
    prctl(PR_SET_DUMPABLE, 0);
    caught = number;
}

bool is_interrupted(void)
{
    return caught != 0;
}

gpupool_error *interrupt_check(void)
{
    if (is_interrupted())
        return error_new(STATUS_CANCELLED, "interrupted");
    return NULL;
}

void interrupt_end(void)
{
    if (caught)
        die();
}
