#include "common/interrupter.h"

#include <errno.h>
#include <unistd.h>

#include "common/invariant.h"

#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

enum { INTERVAL_NS = 250000 };

static void do_nothing(int number)
{
    (void)number;
}

bool interrupter_open(struct interrupter *interrupter)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, INTERRUPTER_SIGNAL);
    sigaction(INTERRUPTER_SIGNAL,
              &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART}, NULL);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);

    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = INTERRUPTER_SIGNAL};
    event.sigev_notify_thread_id = thread_id();
    interrupter->has_timer = timer_create(CLOCK_MONOTONIC, &event, &interrupter->timer) == 0;
    return interrupter->has_timer;
}

void interrupter_close(struct interrupter *interrupter)
{
    if (interrupter->has_timer)
        timer_delete(interrupter->timer);
    interrupter->has_timer = false;
}

static void set_interval(const struct interrupter *interrupter, long interval_ns)
{
    int cause = errno;
    struct itimerspec times = {.it_interval.tv_nsec = interval_ns, .it_value.tv_nsec = interval_ns};
    if (interrupter->has_timer)
        timer_settime(interrupter->timer, 0, &times, NULL);
    errno = cause;
}

void interrupter_begin(const struct interrupter *interrupter)
{
    set_interval(interrupter, INTERVAL_NS);
}

void interrupter_end(const struct interrupter *interrupter)
{
    set_interval(interrupter, 0);
}
