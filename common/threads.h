/* What threads need and glibc 2.28 or libuv 1.43 lacks. Deadlines are of monotonic_ns. */
#pragma once

#include <pthread.h>

#include "common/base.h"

/* How many processors this thread may run on. At least 1. */
size_t processor_count(void);

/* Makes a condition on which condition_wait may be called. */
void condition_init(pthread_cond_t *condition);
/* It may return early, as pthread_cond_wait may. */
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline);

/* One thread rings it, and another waits for that. */
struct bell {
    pthread_mutex_t lock;
    pthread_cond_t rings;
    bool has_rung;
};

void bell_init(struct bell *bell);
void bell_ring(struct bell *bell);
/* Whether it has rung since the last wait, or does before the deadline. */
bool bell_wait(struct bell *bell, uint64_t deadline);
