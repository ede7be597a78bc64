#include "server/device/lock.h"

#include "server/base/clock.h"

void device_lock_init(struct device *device)
{
    uv_mutex_init(&device->lock);
    uv_cond_init(&device->wake);
    uv_mutex_init(&device->fairness.lock);
    uv_cond_init(&device->fairness.has_admitted);
    device->fairness.awaited_admissions = UINT64_MAX;
}

void device_lock_destroy(struct device *device)
{
    INVARIANT(device->fairness.admissions == device->fairness.arrivals);
    uv_cond_destroy(&device->fairness.has_admitted);
    uv_mutex_destroy(&device->fairness.lock);
    uv_cond_destroy(&device->wake);
    uv_mutex_destroy(&device->lock);
}

static void count_admission(struct lock_fairness *fairness)
{
    uint64_t admissions = ++fairness->admissions;
    if (admissions < fairness->awaited_admissions)
        return;
    uv_mutex_lock(&fairness->lock);
    fairness->awaited_admissions = UINT64_MAX;
    uv_cond_broadcast(&fairness->has_admitted);
    uv_mutex_unlock(&fairness->lock);
}

/* This writes awaited_admissions and then reads admissions, and count_admission does the reverse.
 * So at least one of them sees the other's write, and no wake-up is lost. */
static void await_admissions(struct lock_fairness *fairness, uint64_t count)
{
    uv_mutex_lock(&fairness->lock);
    for (;;) {
        fairness->awaited_admissions = min_u64(fairness->awaited_admissions, count);
        if (fairness->admissions >= count)
            break;
        uv_cond_wait(&fairness->has_admitted, &fairness->lock);
    }
    uv_mutex_unlock(&fairness->lock);
}

static void expire_leases(struct device *device)
{
    ledger_advance(&device->ledger, lease_clock_now(), wall_ns());
}

struct ledger *device_enter(struct device *device)
{
    INVARIANT(!device_is_locked(device));
    device->fairness.arrivals++;
    uv_mutex_lock(&device->lock);
    count_admission(&device->fairness);
    expire_leases(device);
    return &device->ledger;
}

void device_reenter(struct device *device)
{
    INVARIANT(!device_is_locked(device));
    progress_note();
    uint64_t arrivals = device->fairness.arrivals;
    if (device->fairness.admissions < arrivals)
        await_admissions(&device->fairness, arrivals);
    device_enter(device);
}

void device_leave(struct device *device)
{
    INVARIANT(device_is_locked(device));
    ledger_commit_records(&device->ledger);
    bool thread_has_work =
        device_has_backlog(device) || device->job_count || device->ledger.cache.has_chores;
    if (device->fairness.arrivals > device->fairness.admissions)
        device->contentions++;
    uv_mutex_unlock(&device->lock);
    if (thread_has_work)
        uv_cond_signal(&device->wake);
}

void device_wait_for_work(struct device *device, uint64_t timeout)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    uv_cond_timedwait(&device->wake, &device->lock, timeout);
    expire_leases(device);
}
