#include "common/threads.h"

#include <sched.h>

size_t processor_count(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return (size_t)CPU_COUNT(&allowed);
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (size_t)online : 1;
}

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t settings;
    pthread_condattr_init(&settings);
    pthread_condattr_setclock(&settings, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &settings);
    pthread_condattr_destroy(&settings);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline)
{
    struct timespec until = to_timespec(deadline);
    /* NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions,cert-con36-c): the caller loops. */
    pthread_cond_timedwait(condition, lock, &until);
}

void bell_init(struct bell *bell)
{
    bell->has_rung = false;
    pthread_mutex_init(&bell->lock, NULL);
    condition_init(&bell->rings);
}

void bell_ring(struct bell *bell)
{
    pthread_mutex_lock(&bell->lock);
    bell->has_rung = true;
    pthread_cond_signal(&bell->rings);
    pthread_mutex_unlock(&bell->lock);
}

bool bell_wait(struct bell *bell, uint64_t deadline)
{
    pthread_mutex_lock(&bell->lock);
    while (!bell->has_rung && monotonic_ns() < deadline)
        condition_wait(&bell->rings, &bell->lock, deadline);
    bool has_rung = bell->has_rung;
    bell->has_rung = false;
    pthread_mutex_unlock(&bell->lock);
    return has_rung;
}
