#include "server/device/descriptors.h"

#include <pthread.h>
#include <sys/resource.h>

enum { MAX_UNTICKETED = 256 };
/* A connection that is one too many, and the descriptors that came with a request. */
enum { IN_PASSING = 4 };
/* A daemon's only tenant leaves less free, for those that a reload may add. */
enum { HELD_FOR_EACH_FREE_IF_ALONE = 7 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t taken_count;
static _Atomic uint64_t set_aside_count;
static uint64_t small_extent_count, small_extent_limit = UINT64_MAX;

/* Read each time, since prlimit can change it. */
static uint64_t process_limit(void)
{
    struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
    (void)getrlimit(RLIMIT_NOFILE, &files);
    return subtract_floor(min_u64(files.rlim_cur, INT32_MAX), set_aside_count);
}

void descriptors_set_aside(uint64_t count, uint64_t max_small_extents)
{
    set_aside_count = count;
    small_extent_limit = max_small_extents;
}

gpupool_error *descriptors_take_small_extent(void)
{
    pthread_mutex_lock(&lock);
    bool fits = small_extent_count < small_extent_limit;
    if (fits)
        small_extent_count++;
    pthread_mutex_unlock(&lock);
    if (fits)
        return NULL;
    return error_new(STATUS_LIMIT_EXCEEDED,
                     "the daemon's ulimit -n lets its vault keep only %" PRIu64
                     " small extents, and more are needed; raise it",
                     small_extent_limit);
}

uint64_t descriptors_small_extents_left(void)
{
    pthread_mutex_lock(&lock);
    uint64_t left = small_extent_limit - small_extent_count;
    pthread_mutex_unlock(&lock);
    return left;
}

void descriptors_give_back_small_extent(void)
{
    pthread_mutex_lock(&lock);
    SUBTRACT(small_extent_count, 1);
    pthread_mutex_unlock(&lock);
}

uint64_t descriptors_max_unticketed(void)
{
    return min_u64(process_limit() / 16 + 1, MAX_UNTICKETED);
}

gpupool_error *descriptors_take(struct tenant *tenant, uint64_t count)
{
    if (count == 0)
        return NULL;
    uint64_t limit = process_limit();
    uint64_t total = subtract_floor(limit / 2, descriptors_max_unticketed() + IN_PASSING);
    uint64_t held_for_each_free = tenant->is_alone ? HELD_FOR_EACH_FREE_IF_ALONE : 1;

    pthread_mutex_lock(&lock);
    uint64_t held = tenant->descriptors;
    bool fits = held + count <= subtract_floor(total, taken_count + count) * held_for_each_free;
    if (fits) {
        tenant->descriptors += count;
        taken_count += count;
    }
    pthread_mutex_unlock(&lock);
    if (fits)
        return NULL;
    return error_new(STATUS_LIMIT_EXCEEDED,
                     "tenant \"%s\" holds %" PRIu64 " of the daemon's %" PRIu64
                     " descriptors, and its share has no descriptors left; map fewer and larger "
                     "blocks, or raise the daemon's ulimit -n",
                     tenant->name, held, limit);
}

void descriptors_take_anyway(struct tenant *tenant, uint64_t count)
{
    pthread_mutex_lock(&lock);
    tenant->descriptors += count;
    taken_count += count;
    pthread_mutex_unlock(&lock);
}

void descriptors_give_back(struct tenant *tenant, uint64_t count)
{
    pthread_mutex_lock(&lock);
    SUBTRACT(tenant->descriptors, count);
    SUBTRACT(taken_count, count);
    pthread_mutex_unlock(&lock);
}
