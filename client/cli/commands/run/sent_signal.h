/* A signal with its sender, so that two processes can tell whether they got the same one. */
#pragma once

#include <signal.h>

#include "common/base.h"

/* How long a sender may take to go from one process to the next. */
#define SIGNAL_SPREAD (200 * MILLISECOND)

struct sent_signal {
    int number;
    pid_t sender;      /* 0 for the kernel. */
    uint64_t taken_at; /* When the launcher got it. */
};

struct sent_signal sent_signal_of(const siginfo_t *info);

/* Gives whether this process has got that signal from that sender too, or gets it within
 * SIGNAL_SPREAD. The signal must be blocked, and is consumed. */
bool await_same_signal(struct sent_signal sent);

/* In the calling thread. For invariants. */
bool is_signal_blocked(int number);
