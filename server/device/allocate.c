#include "server/device/allocate.h"

#include "server/device/cache_pages.h"
#include "server/device/dedicated.h"
#include "server/device/descriptors.h"
#include "server/device/evict.h"
#include "server/device/lock.h"
#include "server/device/plans.h"
#include "server/device/reclaim.h"
#include "server/device/sample.h"
#include "server/device/thread.h"

static bool is_placed(const struct alloc_batch *batch)
{
    return batch->placed == batch->count;
}

/* Has the backend provide what alloc_batch_plan asked for, if anything. */
static gpupool_error *provide(struct allocate_job *job, struct plan *plan,
                              struct dedicated *dedicated)
{
    struct alloc_batch *batch = &job->batch;
    if (dedicated) {
        uint64_t used_bytes = batch->items[batch->placed]->spec.size_bytes;
        TRY(device_make_dedicated(job->device, dedicated, job->descriptor, used_bytes));
        alloc_batch_take_dedicated(&job->device->ledger, batch, dedicated);
    } else if (plan->count) {
        TRY(device_run_plan(job->device, plan));
    }
    return NULL;
}

static gpupool_error *place_all(struct allocate_job *job, bool *out_driver_refused)
{
    struct device *device = job->device;
    struct alloc_batch *batch = &job->batch;
    *out_driver_refused = false;
    for (bool has_sampled = false;;) {
        TRY(alloc_batch_place(&device->ledger, batch));
        if (is_placed(batch)) {
            /* The driver may have taken more than it gave, for page tables. */
            if (has_sampled)
                device_sample_free(device);
            return NULL;
        }
        if (!has_sampled) {
            /* The lock is dropped meanwhile, so look again before planning. */
            device_sample_free(device);
            has_sampled = true;
            continue;
        }
        struct plan plan;
        struct dedicated *dedicated;
        batch->small_extents_left = descriptors_small_extents_left();
        TRY(alloc_batch_plan(&device->ledger, batch, &plan, &dedicated));
        gpupool_error *error = provide(job, &plan, dedicated);
        /* Another device has taken those that the plan counted on. */
        if (error_is(error, STATUS_LIMIT_EXCEEDED) && !dedicated &&
            descriptors_small_extents_left() < batch->small_extents_left) {
            error_free(error);
            continue;
        }
        *out_driver_refused = error_is(error, STATUS_OUT_OF_MEMORY);
        TRY(error);
    }
}

/* Leaves the batch with nothing placed if it would do better with the memory that is on its way
 * back. Dedicated memory on its way back still counts against its tenant's limits. */
static gpupool_error *place_without_waiting(struct allocate_job *job)
{
    bool driver_refused;
    job->batch.can_wait = true;
    gpupool_error *error = place_all(job, &driver_refused);
    job->batch.can_wait = false;
    if (!error_is(error, STATUS_OUT_OF_MEMORY) && !error_is(error, STATUS_LIMIT_EXCEEDED))
        return error;
    error_free(error);
    alloc_batch_abort(&job->device->ledger, &job->batch);
    return NULL;
}

/* By the second try, another process's memory has been sampled and late frees have come back. If
 * the driver still refuses what it calls free, only the cache is left. */
static gpupool_error *place_with_all_memory(struct allocate_job *job)
{
    struct alloc_batch *batch = &job->batch;
    for (int tries = 1;; tries++) {
        bool driver_refused;
        gpupool_error *error = place_all(job, &driver_refused);
        if (!error_is(error, STATUS_OUT_OF_MEMORY) || batch->keeps_to_cache ||
            (tries > 1 && !driver_refused))
            return error;
        error_free(error);
        alloc_batch_abort(&job->device->ledger, batch);
        batch->keeps_to_cache = tries > 1;
        device_finish_reclaiming(job->device);
    }
}

/* One that cannot fit even with all of the cache's memory has failed before its precheck. */
static bool could_use_cache(const struct ledger *ledger, const struct alloc_batch *batch)
{
    return ledger->activity.cache_reserved_bytes && batch->is_prechecked && !batch->lacks_quota &&
           !batch->is_confined &&
           (batch->short_heap == HEAP_DEVICE || batch->short_heap == HEAP_MANAGED);
}

/* The cache gives what seems to be lacking, and then twice as much each time. */
static gpupool_error *place_beside_cache(struct allocate_job *job)
{
    struct ledger *ledger = &job->device->ledger;
    struct alloc_batch *batch = &job->batch;
    for (uint64_t given_bytes = 0;;) {
        gpupool_error *error = place_with_all_memory(job);
        if (!error_is(error, STATUS_OUT_OF_MEMORY) || !could_use_cache(ledger, batch))
            return error;
        error_free(error);
        uint64_t needed_bytes = alloc_batch_bytes(ledger, batch, HEAP_DEVICE) +
                                alloc_batch_bytes(ledger, batch, HEAP_MANAGED) -
                                batch->drawing_bytes;
        alloc_batch_abort(ledger, batch);
        batch->keeps_to_cache = false;
        given_bytes += device_shrink_cache(
            job->device, max_u64(ledger_cache_to_yield(ledger, needed_bytes), given_bytes + 1));
    }
}

static gpupool_error *commit_or_abort(struct allocate_job *job, gpupool_error *error)
{
    if (!error)
        error = alloc_batch_commit(&job->device->ledger, &job->batch, job->ids);
    alloc_batch_abort(&job->device->ledger, &job->batch);
    return error;
}

/* For a batch that has been found to lack room. Hits may take what is evicted for it, so it looks
 * again after every try. */
static gpupool_error *evict_or_refuse(struct allocate_job *job)
{
    struct alloc_batch *batch = &job->batch;
    for (struct eviction_attempt attempt = {0};;) {
        if (batch->lacks_quota)
            attempt.lacks = LACK_OF_QUOTA;
        else
            attempt.lacks = lack_of_memory(batch->short_heap);
        batch->small_extents_left = descriptors_small_extents_left();
        TRY(device_evict_for(job->device, (struct demand){.batch = batch}, &attempt));
        if (!attempt.should_retry)
            return alloc_batch_refuse(&job->device->ledger, batch, attempt.lacks);
        batch->keeps_to_cache = false;
        gpupool_error *error = commit_or_abort(job, place_beside_cache(job));
        if (!error_is(error, STATUS_OUT_OF_MEMORY))
            return error;
        error_free(error);
    }
}

static gpupool_error *run_miss(struct job *job)
{
    struct allocate_job *allocate = CONTAINER_OF(job, struct allocate_job, job);
    struct device *device = allocate->device;
    struct alloc_batch *batch = &allocate->batch;

    INVARIANT(device_is_locked_by_its_thread(device) && batch->placed == 0);

    /* So that what was freed just before is used again, and the pool does not grow instead. */
    TRY(device_await_reclaiming(device, alloc_batch_bytes(&device->ledger, batch, HEAP_COUNT)));
    gpupool_error *error = NULL;
    if (device_has_backlog(device))
        error = place_without_waiting(allocate);
    if (!error && !is_placed(batch)) {
        TRY(device_await_all_reclaiming(device));
        error = place_beside_cache(allocate);
    }
    error = commit_or_abort(allocate, error);
    if (!error_is(error, STATUS_OUT_OF_MEMORY))
        return error;
    error_free(error);
    return evict_or_refuse(allocate);
}

void device_allocate(struct allocate_job *job)
{
    struct ledger *ledger = device_enter(job->device);
    gpupool_error *error = alloc_batch_place(ledger, &job->batch);
    bool is_miss = !error && !is_placed(&job->batch);
    if (!error && !is_miss)
        error = alloc_batch_commit(ledger, &job->batch, job->ids);
    alloc_batch_abort(ledger, &job->batch);
    device_leave(job->device);
    /* It lacks quota, which eviction might give. */
    if (error_is(error, STATUS_OUT_OF_MEMORY)) {
        error_free(error);
        is_miss = true;
    }

    job->job.run = run_miss;
    if (is_miss)
        device_submit(job->device, &job->job);
    else
        job->job.done(&job->job, error);
}

void device_free(struct device *device, struct scope scope, uint64_t lease_id, const uint64_t *ids,
                 size_t count)
{
    struct ledger *ledger = device_enter(device);
    struct lease *lease = lease_find(ledger, scope, lease_id);
    for (size_t i = 0; lease && i < count; i++)
        allocation_let_go(ledger, lease, ids[i]);
    device_leave(device);
}
