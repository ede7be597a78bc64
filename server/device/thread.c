#include "server/device/thread.h"

#include <stdlib.h>

#include "common/service/log.h"
#include "server/device/cache_pages.h"
#include "server/device/lock.h"
#include "server/device/plans.h"
#include "server/device/reclaim.h"
#include "server/device/sample.h"

#define UPKEEP_INTERVAL (250 * MILLISECOND)

void device_submit(struct device *device, struct job *job)
{
    INVARIANT(job->run && job->done);
    device_enter(device);
    job->awaited_bytes = 0;
    fair_queue_add(&device->jobs, &job->in_queue);
    device->job_count++;
    device_leave(device);
}

/* Between jobs no batch or plan is open, so the ledger must balance. */
static void check_ledger(struct device *device)
{
    INVARIANT(device_is_locked_by_its_thread(device) && !device->running_job);
    if (!CHECKS_INVARIANTS)
        return;
    const char *fault = ledger_check(&device->ledger);
    if (fault) {
        log_error("the ledger of device %u is wrong: %s", device->config.index, fault);
        abort();
    }
}

static void resume_jobs(struct device *device)
{
    bool has_backlog = device_has_backlog(device);
    for (struct job *job = TAILQ_FIRST(&device->waiting_jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, in_waiting);
        if (has_backlog && job->resumes_at > device->reclaim_steps)
            continue;
        TAILQ_REMOVE(&device->waiting_jobs, job, in_waiting);
        fair_queue_add(&device->jobs, &job->in_queue);
    }
}

/* False if there is none, and then it has kept the lock. */
static bool run_next_job(struct device *device)
{
    resume_jobs(device);
    struct fair_queue_item *item = fair_queue_take(&device->jobs);
    if (!item)
        return false;
    struct job *job = CONTAINER_OF(item, struct job, in_queue);
    SUBTRACT(device->job_count, 1);

    device->running_job = job;
    gpupool_error *error = job->run(job);
    INVARIANT(device_is_locked(device));
    device->running_job = NULL;

    if (error == &job_waits) {
        TAILQ_INSERT_TAIL(&device->waiting_jobs, job, in_waiting);
        device->job_count++;
        return true;
    }
    device_leave(device);
    job->done(job, error);
    device_reenter(device);
    return true;
}

/* False if there are none, and then it has kept the lock. */
static bool do_chores(struct device *device)
{
    if (!device->ledger.cache.has_chores)
        return false;
    cache_do_chores(&device->ledger);
    device_leave(device);
    device_reenter(device);
    return true;
}

static gpupool_error *trim_cache(struct device *device)
{
    struct ledger *ledger = &device->ledger;
    if (!device_has_failed(device)) {
        TRY(device_trim_overdrawn(device));
        /* Another process may have taken memory that was promised, or the headroom. */
        struct plan plan;
        uint64_t lacking_bytes = ledger_lacking_bytes(ledger, HEAP_DEVICE, 0);
        device_shrink_cache(device, ledger_cache_to_yield(ledger, 0));
        TRY(plan_release(&ledger->heaps[HEAP_DEVICE].pool, lacking_bytes, &plan));
        if (plan.count)
            TRY(device_run_plan(device, &plan));
    }
    if (ledger->now < device->config.idle_trim)
        return NULL;
    return device_trim(device, ledger->now - device->config.idle_trim);
}

static void trim_journal(struct ledger *ledger)
{
    if (!ledger->journal)
        return;
    receipts_expire(ledger);
    ledger_commit_records(ledger);
    journal_trim(ledger->journal);
}

static void do_upkeep(struct device *device)
{
    check_ledger(device);
    cache_tidy(&device->ledger);
    trim_journal(&device->ledger);
    device_sample_free(device);
    if (!device_has_failed(device) && device->ledger.now >= device->ledger.clears_again_at)
        allocation_retry_clears(&device->ledger);
    gpupool_error *error = trim_cache(device);
    if (error)
        log_warning("device %u cannot trim its cache: %s", device->config.index, error->message);
    error_free(error);
}

static void give_everything_back(struct device *device)
{
    ledger_clear(&device->ledger);
    device_finish_reclaiming(device);
    error_free(device_trim(device, UINT64_MAX));
    device_finish_reclaiming(device);
    check_ledger(device);
}

static void run_thread(void *argument)
{
    struct device *device = argument;
    uint64_t upkeep_at = 0;
    progress_begin(&device->progress);
    device_enter(device);
    while (!device->is_stopping || device->job_count) {
        progress_note();
        if (monotonic_ns() >= upkeep_at) {
            do_upkeep(device);
            upkeep_at = monotonic_ns() + UPKEEP_INTERVAL;
            continue;
        }
        bool has_run_job = run_next_job(device);
        bool has_reclaimed = device_reclaim_step(device);
        bool has_done_chores = do_chores(device);
        if (!has_run_job && !has_reclaimed && !has_done_chores)
            device_wait_for_work(device, subtract_floor(upkeep_at, monotonic_ns()));
    }
    give_everything_back(device);
    device_leave(device);
    progress_end();
}

gpupool_error *device_thread_start(struct device *device)
{
    /* Under the lock, so that the new thread finds its own id there. */
    uv_mutex_lock(&device->lock);
    device->has_thread = uv_thread_create(&device->thread, run_thread, device) == 0;
    uv_mutex_unlock(&device->lock);
    if (!device->has_thread)
        return error_no_thread();
    return NULL;
}

void device_thread_stop(struct device *device)
{
    if (!device->has_thread)
        return;
    INVARIANT(!is_on_thread(device->thread));
    device_enter(device);
    device->is_stopping = true;
    uv_cond_signal(&device->wake);
    device_leave(device);
    uv_thread_join(&device->thread);
    INVARIANT(device->job_count == 0);
}
