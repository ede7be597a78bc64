/* A progress bar on stderr. It is shown only on a terminal. */
#pragma once

#include "common/base.h"

/* A copy updates its bar, and checks for Ctrl-C, after each piece of this size. */
#define COPY_PIECE_BYTES (16 * MIB)

/* All zero is a bar that has not been drawn. */
struct progress {
    uint64_t drawn_at, started_at;
};

/* For work that is counted in some unit, such as "events". */
void progress_update(struct progress *progress, uint64_t done, uint64_t total, const char *unit);

/* For a copy, with its rate. `total_bytes` is 0 if the size is not known. */
void progress_copy(struct progress *progress, uint64_t done_bytes, uint64_t total_bytes);

void progress_clear(struct progress *progress);
