#include "server/device/reclaim.h"

#include "common/service/log.h"
#include "server/device/addresses.h"
#include "server/device/dedicated.h"
#include "server/device/health.h"
#include "server/device/lock.h"
#include "server/device/plans.h"

/* The most that one step does. */
enum { RECLAIMED_AT_ONCE = 512, CLEARED_AT_ONCE = 64, TRIMMED_AT_ONCE = 256 };
#define CLEARED_BYTES_AT_ONCE (64 * MIB)

/* Even the smallest job waits for this many steps, which is all that everyday frees take. */
enum { LEAST_AWAITED_STEPS = 4 };

gpupool_error job_waits = {STATUS_INTERNAL, "the job waits for freed memory"};

static gpupool_error *trim_pool(struct device *device, struct pool *pool, uint64_t idle_since)
{
    while (!device_has_failed(device)) {
        struct plan plan;
        TRY(plan_trim(pool, idle_since, TRIMMED_AT_ONCE, &plan));
        bool is_last = plan.count < TRIMMED_AT_ONCE;
        if (plan.count)
            TRY(device_run_plan(device, &plan));
        /* Idle cache can wait for the next upkeep, and a job should not. */
        if (is_last || (idle_since != UINT64_MAX && device->job_count))
            break;
    }
    return NULL;
}

gpupool_error *device_trim(struct device *device, uint64_t idle_since)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    struct ledger *ledger = &device->ledger;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        TRY(trim_pool(device, &ledger->heaps[heap].pool, idle_since));
    /* Only this thread frees a reservation, so each is still there after its trim. */
    for (struct reservation *own = reservation_from(ledger, 0); own;
         own = reservation_from(ledger, span_end(own->offsets)))
        TRY(trim_pool(device, &own->pool, own->lease ? idle_since : UINT64_MAX));
    return NULL;
}

gpupool_error *device_trim_overdrawn(struct device *device)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    struct ledger *ledger = &device->ledger;
    for (struct reservation *own = reservation_from(ledger, 0); own;
         own = reservation_from(ledger, span_end(own->offsets)))
        if (own->lease && ledger_is_overdrawn(ledger, own))
            TRY(trim_pool(device, &own->pool, ledger->now));
    return NULL;
}

/* Gives back what it can of the first reservation that is closing. */
static void close_reservation(struct device *device)
{
    struct reservation *ended = LIST_FIRST(&device->ledger.closing);
    INVARIANT(!ended->lease);
    /* A block that comes back during the trim leaves more to do. */
    gpupool_error *error = NULL;
    for (uint64_t before = UINT64_MAX; !error && ended->pool.reserved_bytes < before;) {
        before = ended->pool.reserved_bytes;
        error = trim_pool(device, &ended->pool, UINT64_MAX);
    }
    error_free(error);
    if (reservation_close(ended)) {
        struct lease_terms terms = {.tenant = ended->account->tenant,
                                    .reserve_bytes = ended->size_bytes,
                                    .pool_base = ended->pool.base,
                                    .pool_key = ended->pool.key};
        reservation_free(&device->ledger, ended);
        device_free_addresses(device, &terms);
    }
}

/* Retires up to `most` allocations of ended leases, lets others have the lock, and returns how
 * many. */
static uint64_t retire_some(struct device *device, uint64_t most)
{
    uint64_t count = min_u64(most, RECLAIMED_AT_ONCE);
    lease_reclaim(&device->ledger, count);
    device_leave(device);
    device_reenter(device);
    return count;
}

/* Not while a transfer has the oldest pinned. Its worker wakes this thread after the piece. */
static bool can_clear(const struct device *device)
{
    const struct allocation *oldest = STAILQ_FIRST(&device->ledger.retired);
    return oldest && !oldest->pins;
}

/* What one call of the backend clears. */
struct clearing {
    struct backend_interval intervals[CLEARED_AT_ONCE * DIRTY_INTERVALS];
    size_t interval_count;
    size_t count;            /* Of the allocations that they lie in. */
    bool is_last_unfinished; /* The last of those has more to clear. */
};

static void take_dirty(struct ledger *ledger, uint64_t most, struct clearing *out)
{
    uint64_t room = CLEARED_BYTES_AT_ONCE;
    out->interval_count = 0;
    out->count = 0;
    out->is_last_unfinished = false;
    for (struct allocation *retired = STAILQ_FIRST(&ledger->retired);
         retired && !retired->pins && room && out->count < min_u64(most, CLEARED_AT_ONCE);
         retired = STAILQ_NEXT(retired, in_retired)) {
        out->count++;
        while (room && retired->dirty.count) {
            struct interval taken = dirty_take(&retired->dirty, room);
            SUBTRACT(room, taken.end - taken.start);
            INVARIANT(out->interval_count < COUNT_OF(out->intervals));
            out->intervals[out->interval_count++] =
                (struct backend_interval){allocation_address(ledger, retired) + taken.start,
                                          taken.end - taken.start, retired->spec.heap, false};
        }
        out->is_last_unfinished = retired->dirty.count > 0;
    }
}

/* Clears up to `most` of the oldest retired allocations, and returns how many it is done with. */
static uint64_t clear_some(struct device *device, uint64_t most)
{
    INVARIANT(can_clear(device));
    struct clearing clearing;
    take_dirty(&device->ledger, most, &clearing);
    bool is_clean = false;
    if (!device_has_failed(device)) {
        /* One line for each round of tries, however many blocks it has. */
        bool is_reported = !STAILQ_EMPTY(&device->ledger.uncleared);
        device_leave(device);
        gpupool_error *error = device->backend->ops->fill(device->backend, clearing.intervals,
                                                          clearing.interval_count, 0);
        if (error && !is_reported)
            log_error("device %u cannot clear freed blocks, and sets them aside until it can: %s",
                      device->config.index, error->message);
        device_reenter(device);
        is_clean = !error;
        error_free(device_note_error(device, error));
    }
    size_t count = clearing.count;
    if (is_clean && clearing.is_last_unfinished)
        count--;
    for (size_t i = 0; i < count; i++)
        allocation_finish_clear(&device->ledger, is_clean);
    return count;
}

bool device_reclaim_step(struct device *device)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    const struct ledger *ledger = &device->ledger;
    if (!ledger->unreclaimed_count && !can_clear(device) && !ledger->dropped_count &&
        LIST_EMPTY(&ledger->closing))
        return false;
    if (ledger->unreclaimed_count)
        retire_some(device, ledger->unreclaimed_count);
    if (can_clear(device))
        clear_some(device, ledger->retired_count);
    if (ledger->dropped_count)
        device_release_oldest_dedicated(device);
    if (!LIST_EMPTY(&ledger->closing))
        close_reservation(device);
    device->reclaim_steps++;
    return true;
}

void device_finish_reclaiming(struct device *device)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    for (uint64_t due = device->ledger.unreclaimed_count; due > 0;)
        due -= retire_some(device, due);
    for (uint64_t due = device->ledger.retired_count; due > 0;) {
        if (can_clear(device))
            due -= clear_some(device, due);
        else
            uv_cond_wait(&device->wake, &device->lock);
    }
    for (uint64_t due = device->ledger.dropped_count; due > 0; due--)
        device_release_oldest_dedicated(device);
    while (!LIST_EMPTY(&device->ledger.closing))
        close_reservation(device);
}

/* About the most steps that the present backlog can take. */
static uint64_t steps_due(const struct device *device)
{
    const struct ledger *ledger = &device->ledger;
    return (ledger->unreclaimed_count + ledger->retired_count) / CLEARED_AT_ONCE +
           device_reserved_bytes(device) / CLEARED_BYTES_AT_ONCE + ledger->dropped_count;
}

gpupool_error *device_await_reclaiming(struct device *device, uint64_t bytes)
{
    INVARIANT(device_is_locked_by_its_thread(device) && device->running_job);
    struct job *job = device->running_job;
    if (!device_has_backlog(device) || job->awaited_bytes >= bytes)
        return NULL;
    job->awaited_bytes = bytes;
    job->resumes_at = device->reclaim_steps + LEAST_AWAITED_STEPS +
                      min_u64(bytes / CLEARED_BYTES_AT_ONCE * 2, steps_due(device));
    return &job_waits;
}

gpupool_error *device_await_all_reclaiming(struct device *device)
{
    TRY(device_await_reclaiming(device, UINT64_MAX));
    device_finish_reclaiming(device);
    return NULL;
}
