/* Tells a thread that is stuck in the driver from one that has much to do there. A thread counts
 * each step that it finishes, and another watches for a count that stands still. */
#pragma once

#include <stdatomic.h>

#include "common/base.h"

/* All zero is that of a thread at rest. */
struct progress {
    _Atomic uint64_t steps;
    _Atomic bool is_at_work;
    uint64_t seen_steps, seen_at; /* The watcher's. */
};

/* The calling thread is at work between these two. */
void progress_begin(struct progress *progress);
void progress_end(void);
/* Counts a step. It does nothing on a thread that is not at work. */
void progress_note(void);

/* For how long it has stood still. One watcher at a time asks, several times a second. */
uint64_t progress_stall_time(struct progress *progress, uint64_t now);
