#include "client/cli/interrupt.h"

#include <signal.h>
#include <unistd.h>

#include "common/base.h"

static volatile sig_atomic_t caught, patience_seconds;
static const char *volatile unfinished;

static void die(void)
{
    sigset_t only;
    if (unfinished)
        unlink(unfinished);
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
    if (!patience_seconds)
        die();
    alarm((unsigned)patience_seconds);
}

static void install(void (*handler)(int))
{
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE, SIGALRM};
    struct sigaction action = {.sa_handler = handler}, before;
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        if (sigaction(signals[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, NULL);
}

void interrupt_catch(unsigned seconds)
{
    patience_seconds = (sig_atomic_t)seconds;
    install(on_signal);
}

void interrupt_forget(void)
{
    install(SIG_DFL);
}

gpupool_error *interrupt_check(void)
{
    return caught ? error_new(STATUS_CANCELLED, "interrupted") : NULL;
}

void interrupt_set_unfinished(const char *path)
{
    unfinished = path;
    if (path)
        install(on_signal);
}

void interrupt_end(void)
{
    if (caught)
        die();
}
