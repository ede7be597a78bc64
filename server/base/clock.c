#include "server/base/clock.h"

#include <pthread.h>

#include "server/base/lease_clock.h"

uint64_t lease_clock_now(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct lease_clock clock;
    pthread_mutex_lock(&lock);
    uint64_t now = lease_clock_tick(&clock, monotonic_ns());
    pthread_mutex_unlock(&lock);
    return now;
}
