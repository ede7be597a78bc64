/* One side of a comparison of calls and copies. Every side gets the same verbs and the same loops:
 *
 *   prepare SIZE          gives both ends that much warm memory, and checks a copy of it
 *   resize SIZE           makes the copies cover only that much of it, and checks one
 *   call, write, read N   times N operations, one after another
 *   probe PAUSE_US        times calls with a pause after each, until the script interrupts
 *   call_from, read_from  see time_spell
 */
#pragma once

#include "tests/bench/programs/loops.h"

/* Each action returns once the far end has acknowledged it. */
struct contender {
    action *prepare; /* Gives the far end host.size bytes. NULL if it needs no telling. */
    action *call;
    action *write, *read; /* They copy host.size bytes. */
};

/* As worker_serve. `more` has the verbs of this side alone, or is NULL. */
void contender_serve(struct contender contender, const struct verb *more);
