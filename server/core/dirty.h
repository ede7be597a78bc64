/* The intervals of an allocation that may not be zero. It errs on the side of too much. */
#pragma once

#include "server/pool/pool.h"

enum { DIRTY_INTERVALS = 4 };

struct dirty {
    size_t count;
    struct interval intervals[DIRTY_INTERVALS]; /* Sorted, and none touches the next. */
};

void dirty_mark(struct dirty *dirty, struct interval added);
/* Takes out up to `most_bytes` of its last interval, which it must have. */
struct interval dirty_take(struct dirty *dirty, uint64_t most_bytes);
