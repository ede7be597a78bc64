#include "server/device/cache_pages.h"

#include "server/device/lock.h"
#include "server/device/plans.h"
#include "server/device/reclaim.h"
#include "server/device/sample.h"

/* The counters see only so many pages on their way back, so these are cleared before more follow.
 */
enum { PAGES_AT_ONCE = 64 };
/* So that one put keeps no other job waiting for long. */
#define MOST_GROWTH_BYTES (128 * MIB)

/* Returns the page's size, or 0 if the tenant has none to give. */
static uint64_t vacate_one_page(struct device *device, struct tenant_cache *own)
{
    struct interval page = cache_give_up_page(&device->ledger, own);
    for (bool has_more = page.start < page.end; has_more;) {
        has_more = cache_vacate_page(&device->ledger, own, page.start);
        device_leave(device);
        device_reenter(device);
    }
    return page.end - page.start;
}

/* A pin lasts for one piece. The page's leaving then wakes this thread. */
static void await_pages(struct device *device)
{
    while (device->ledger.cache.leaving_count) {
        ledger_commit_records(&device->ledger);
        uv_cond_wait(&device->wake, &device->lock);
    }
    device_finish_reclaiming(device);
}

uint64_t device_shrink_cache(struct device *device, uint64_t bytes)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    const struct cache *cache = &device->ledger.cache;
    uint64_t given_bytes = 0;
    while (given_bytes < bytes && cache->largest) {
        for (int count = 0; count < PAGES_AT_ONCE && given_bytes < bytes && cache->largest; count++)
            given_bytes += vacate_one_page(device, cache->largest);
        await_pages(device);
    }
    return given_bytes;
}

static gpupool_error *grow(struct page_job *job, struct tenant_cache *own, uint64_t bytes)
{
    struct device *device = job->device;
    uint64_t taken_bytes = 0;
    gpupool_error *error = cache_take_spares(&device->ledger, own, bytes, &taken_bytes);
    job->has_got_any = taken_bytes > 0;
    if (error || taken_bytes >= bytes)
        return error;

    struct plan plan;
    device_sample_free(device);
    TRY(cache_plan_spares(&device->ledger, bytes - taken_bytes, &plan));
    if (plan.count == 0)
        return NULL;
    error_free(device_run_plan(device, &plan));
    device_sample_free(device);
    error = cache_take_spares(&device->ledger, own, bytes - taken_bytes, &taken_bytes);
    job->has_got_any = job->has_got_any || taken_bytes > 0;
    return error;
}

gpupool_error *page_job_run(struct job *job)
{
    struct page_job *page_job = CONTAINER_OF(job, struct page_job, job);
    struct device *device = page_job->device;
    struct tenant_cache *own = tenant_cache_find(&device->ledger, page_job->tenant);
    uint64_t bytes = min_u64(min_u64(page_job->wanted_bytes, MOST_GROWTH_BYTES),
                             max_u64(subtract_floor(cache_quota_bytes(own), own->taken_bytes), 1));
    INVARIANT(device_is_locked_by_its_thread(device));
    /* What was freed just before is used again, so that the pool does not grow instead. */
    TRY(device_await_reclaiming(device, bytes));
    error_free(grow(page_job, own, bytes));
    if (!page_job->has_got_any && device_has_backlog(device)) {
        TRY(device_await_all_reclaiming(device));
        error_free(grow(page_job, own, bytes));
    }
    struct tenant_cache *donor =
        page_job->has_got_any ? NULL : cache_find_donor(&device->ledger, own);
    if (donor) {
        vacate_one_page(device, donor);
        await_pages(device);
        error_free(grow(page_job, own, 1));
    }
    if (!page_job->has_got_any)
        cache_note_refusal(&device->ledger, own);
    return NULL;
}
