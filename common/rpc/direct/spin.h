/* Decides whether a thread that waits for its peer spins before it sleeps.
 *
 * An answer that comes within microseconds is seen far sooner by a thread that has not slept. But
 * on a busy machine, spinning keeps others from running, and perhaps the peer itself. So a spin is
 * short, and each one that fails makes the thread sleep at once for more of its next waits. Nor
 * does it spin soon after a long wait, which is the mark of a busy machine or of rare calls. */
#pragma once

#include "common/base.h"
#include "common/error.h"

#define SPIN_TIME (50 * MICROSECOND)
/* Well over what it takes to wake both ends on a quiet machine. */
#define LONG_WAIT (250 * MICROSECOND)
enum { WAITS_AFTER_LONG_ONE = 8 };

struct spin {
    bool is_allowed;
    unsigned penalty;       /* How many waits sleep at once after the last failure. */
    unsigned waits_to_skip; /* Those of them that are still to come. */
    uint64_t began_at;      /* Of the latest wait. */
};

/* True, unless GPUPOOL_SPIN turns spinning off. */
gpupool_error *spin_read_setting(bool *out_is_allowed);

/* Asks `is_ready` until it is true, and then returns true. False means that it is time to sleep. */
bool spin_until(struct spin *spin, bool (*is_ready)(void *state), void *state);

/* For after that sleep. */
void spin_note_waking(struct spin *spin);
