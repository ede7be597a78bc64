/* The parts of an allocation that may not be zero. It errs on the side of too much. */
#pragma once

#include "server/core/pool.h"

enum { DIRTY_INTERVALS = 4 };

struct dirty {
    size_t count;
    struct interval intervals[DIRTY_INTERVALS]; /* Sorted and apart. */
};

void dirty_mark(struct dirty *dirty, struct interval added);
