#include "server/daemon/ulimits.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>
#include <uv.h>

#include "common/threads.h"

/* A new thread's stack has the size of the soft limit, so that is not raised beyond this. */
#define STACK_BYTES (8 * MIB)
#define LEAST_STACK_BYTES MIB
/* Each timer of common/interrupter.h counts as a pending signal. */
enum { LEAST_DESCRIPTORS = 128, LEAST_PENDING_SIGNALS = 16 };
/* gRPC starts a few threads, and in some releases one for each core, up to a number. */
enum { FIXED_GRPC_THREADS = 8, MOST_GRPC_THREADS_FOR_CORES = 32 };

static uint64_t limit_of(int resource)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    (void)getrlimit(resource, &limit);
    return limit.rlim_cur;
}

static void set_soft_limit(int resource, uint64_t wanted)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0)
        return;
    limit.rlim_cur = min_u64(wanted, limit.rlim_max);
    (void)setrlimit(resource, &limit);
}

void ulimits_raise(void)
{
    static const int resources[] = {RLIMIT_NOFILE, RLIMIT_NPROC,  RLIMIT_AS,    RLIMIT_DATA,
                                    RLIMIT_CPU,    RLIMIT_RTTIME, RLIMIT_FSIZE, RLIMIT_SIGPENDING};
    for (size_t i = 0; i < COUNT_OF(resources); i++)
        set_soft_limit(resources[i], RLIM_INFINITY);

    /* glibc has read the limit on stacks already. */
    set_soft_limit(RLIMIT_STACK, STACK_BYTES);
    pthread_attr_t defaults;
    if (pthread_getattr_default_np(&defaults) == 0) {
        (void)pthread_attr_setstacksize(&defaults, limit_of(RLIMIT_STACK));
        (void)pthread_setattr_default_np(&defaults);
        pthread_attr_destroy(&defaults);
    }
}

static gpupool_error *require_unlimited(int resource, char flag, uint64_t unit, const char *why)
{
    if (limit_of(resource) == RLIM_INFINITY)
        return NULL;
    return error_new(STATUS_LIMIT_EXCEEDED, "ulimit -%c is %" PRIu64 ", and must be unlimited: %s",
                     flag, limit_of(resource) / unit, why);
}

static gpupool_error *require_at_least(int resource, char flag, uint64_t unit, uint64_t least)
{
    if (limit_of(resource) >= least)
        return NULL;
    return error_new(STATUS_LIMIT_EXCEEDED,
                     "ulimit -%c is %" PRIu64 ", and must be at least %" PRIu64, flag,
                     limit_of(resource) / unit, least / unit);
}

static void wait_for_release(void *lock)
{
    uv_mutex_lock(lock);
    uv_mutex_unlock(lock);
}

/* The limit counts all of a user's threads, and a cgroup has another, so only a trial tells. */
gpupool_error *ulimits_try_threads(void)
{
    uv_thread_t threads[FIXED_GRPC_THREADS + MOST_GRPC_THREADS_FOR_CORES];
    size_t wanted = min_u64(FIXED_GRPC_THREADS + processor_count(), COUNT_OF(threads));
    size_t count = 0;
    uv_mutex_t lock;
    uv_mutex_init(&lock);
    uv_mutex_lock(&lock);
    while (count < wanted && uv_thread_create(&threads[count], wait_for_release, &lock) == 0)
        count++;
    uv_mutex_unlock(&lock);
    for (size_t i = 0; i < count; i++)
        uv_thread_join(&threads[i]);
    uv_mutex_destroy(&lock);
    if (count < wanted)
        return error_no_thread();
    return NULL;
}

gpupool_error *ulimits_check(void)
{
    const char *aborts = "gRPC aborts when it is refused memory, and every lease would be lost; "
                         "limit the daemon with --host-memory and quotas instead";
    const char *kills = "the kernel would kill the daemon once that time is used, with every lease";
    TRY(require_unlimited(RLIMIT_AS, 'v', KIB, aborts));
    TRY(require_unlimited(RLIMIT_DATA, 'd', KIB, aborts));
    TRY(require_unlimited(RLIMIT_CPU, 't', 1, kills));
    int policy = sched_getscheduler(0) & ~SCHED_RESET_ON_FORK;
    if (policy == SCHED_FIFO || policy == SCHED_RR)
        TRY(require_unlimited(RLIMIT_RTTIME, 'R', 1, kills));
    TRY(require_at_least(RLIMIT_STACK, 's', KIB, LEAST_STACK_BYTES));
    TRY(require_at_least(RLIMIT_NOFILE, 'n', 1, LEAST_DESCRIPTORS));
    return require_at_least(RLIMIT_SIGPENDING, 'i', 1, LEAST_PENDING_SIGNALS);
}

size_t ulimits_descriptors(void)
{
    return min_u64(limit_of(RLIMIT_NOFILE), INT32_MAX);
}

size_t ulimits_descriptors_in_use(size_t closed_count)
{
    size_t open_count = 0, limit = ulimits_descriptors();
    for (size_t number = 0; number < limit && number - open_count <= closed_count; number++)
        if (fcntl((int)number, F_GETFD) >= 0)
            open_count++;
    return open_count;
}
