#include "client/cli/commands/run/sent_signal.h"

#include <errno.h>

struct sent_signal sent_signal_of(const siginfo_t *info)
{
    struct sent_signal sent = {.number = info->si_signo, .taken_at = monotonic_ns()};
    if (info->si_code != SI_KERNEL)
        sent.sender = info->si_pid;
    return sent;
}

bool await_same_signal(struct sent_signal sent)
{
    INVARIANT(is_signal_blocked(sent.number));
    sigset_t only;
    siginfo_t info;
    sigemptyset(&only);
    sigaddset(&only, sent.number);
    for (;;) {
        uint64_t left = subtract_floor(sent.taken_at + SIGNAL_SPREAD, monotonic_ns());
        int number = sigtimedwait(&only, &info, &(struct timespec){0, (long)left});
        if (number < 0 && errno != EINTR)
            return false;
        if (number > 0 && sent_signal_of(&info).sender == sent.sender)
            return true;
    }
}

bool is_signal_blocked(int number)
{
    sigset_t blocked;
    return pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0 && sigismember(&blocked, number) == 1;
}
