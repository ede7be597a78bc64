/* What must be true unless gpupool itself has a bug. Bad input gets an error instead.
 *
 * A checking build (GPUPOOL_CHECK_INVARIANTS, which the asan, tsan and fuzz presets set) stops at
 * the first invariant that does not hold. Other builds compile the conditions but do not run them,
 * so a condition must have no effect. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

#ifdef GPUPOOL_CHECK_INVARIANTS
enum { CHECKS_INVARIANTS = true };
#else
enum { CHECKS_INVARIANTS = false };
#endif

_Noreturn void invariant_failed(const char *condition, const char *file, int line);

#define INVARIANT(condition) \
    do { \
        if (CHECKS_INVARIANTS && !(condition)) \
            invariant_failed(#condition, __FILE__, __LINE__); \
    } while (0)

/* Takes an amount off a counter that must hold at least that much. Both are read more than once. */
#define SUBTRACT(counter, amount) \
    do { \
        INVARIANT((counter) >= (amount)); \
        (counter) -= (amount); \
    } while (0)

/* gettid, which glibc has only from 2.30 on. */
pid_t thread_id(void);

/* Whether the calling thread holds the mutex, which may be a uv_mutex_t. For invariants only: it
 * reads the owner that glibc records. */
static inline bool holds_mutex(const pthread_mutex_t *mutex)
{
    return __atomic_load_n(&mutex->__data.__owner, __ATOMIC_RELAXED) == thread_id();
}

static inline bool is_on_thread(pthread_t thread)
{
    return pthread_equal(pthread_self(), thread);
}
