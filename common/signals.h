/* A new thread inherits its creator's mask, and the host program's signals are not the library's to
 * take. So whatever may start a thread runs between these two. */
#pragma once

#include <signal.h>

static inline sigset_t signals_block_all(void)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    return previous;
}

static inline void signals_restore(const sigset_t *previous)
{
    pthread_sigmask(SIG_SETMASK, previous, NULL);
}
