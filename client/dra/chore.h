/* A thread that does one thing again and again, for as long as the process lasts. */
#pragma once

#include "common/base.h"
#include "common/error.h"
#include "common/threads.h"

struct chore {
    const char *failure; /* What the log says before an error's message. */
    gpupool_error *(*run)(void *state);
    void *state;
    uint64_t period, period_after_failure;

    struct bell hurry;
};

/* The first run is at once. A failure is logged when it begins, and each hour while it lasts. */
gpupool_error *chore_start(struct chore *chore);

/* Has it run again without its wait. */
void chore_hurry(struct chore *chore);
