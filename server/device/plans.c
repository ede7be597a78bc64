#include "server/device/plans.h"

#include <stdlib.h>
#include <unistd.h>

#include "server/device/descriptors.h"
#include "server/device/health.h"
#include "server/device/lock.h"

enum { INTERVALS_CLEARED_AT_ONCE = 256 };

/* A pool's handle for an extent is the address of this. */
struct extent {
    uint64_t handle; /* The backend's. */
    uint64_t key;    /* In the vault, or 0 if it has no descriptor of its own. */
    bool counts_as_small;
    struct record record;
    LIST_ENTRY(extent) in_device;
};

static struct extent *extent_of(const struct step *step)
{
    return (struct extent *)(uintptr_t)step->handle;
}

static gpupool_error *add_extent(struct device *device, struct step *step)
{
    struct extent *extent = calloc(1, sizeof *extent);
    if (!extent)
        return error_no_memory();
    LIST_INSERT_HEAD(&device->extents, extent, in_device);
    step->handle = (uintptr_t)extent;
    return NULL;
}

/* For one that is to have a descriptor. */
static gpupool_error *count_if_small(const struct device *device, const struct step *step)
{
    if (step->to->size > device->backend->granule_bytes)
        return NULL;
    TRY(descriptors_take_small_extent());
    extent_of(step)->counts_as_small = true;
    return NULL;
}

static void forget_extent(struct device *device, struct extent *extent)
{
    if (extent->counts_as_small)
        descriptors_give_back_small_extent();
    journal_erase(device->ledger.journal, &extent->record);
    LIST_REMOVE(extent, in_device);
    free(extent);
}

void device_forget_extents(struct device *device)
{
    for (struct extent *extent = LIST_FIRST(&device->extents), *next; extent; extent = next) {
        next = LIST_NEXT(extent, in_device);
        forget_extent(device, extent);
    }
}

/* ---- Steps, without the lock ---- */

/* Gives back an extent that is not mapped, after `error` or as the step's purpose. */
static gpupool_error *release_extent(struct device *device, struct step *step,
                                     struct backend_interval where, gpupool_error *error)
{
    struct extent *extent = extent_of(step);
    if (extent->key)
        close(deposits_take_back(device->config.deposits, extent->key));
    extent->key = 0;
    gpupool_error *failure =
        device->backend->ops->release(device->backend, where.heap, where.size, extent->handle);
    if (failure)
        step->outcome = STEP_STUCK;
    else if (step->to)
        step->outcome = STEP_DROPPED;
    else
        step->outcome = STEP_DONE;
    return error_first(error, failure);
}

static struct backend_interval interval_of(const struct pool *pool, const struct span *extent)
{
    return (struct backend_interval){pool->base + extent->start, extent->size, pool->heap, false};
}

static gpupool_error *create_extent(struct device *device, struct step *step,
                                    struct backend_interval to)
{
    struct backend *backend = device->backend;
    TRY(add_extent(device, step));
    struct extent *extent = extent_of(step);
    if (!backend->can_keep[to.heap] || backend->is_host_memory)
        return backend->ops->create(backend, to.heap, to.size, &extent->handle);

    int descriptor = -1;
    TRY(count_if_small(device, step));
    TRY(backend->ops->create_keepable(backend, to.heap, to.size, &extent->handle, &descriptor));
    gpupool_error *error =
        deposits_put(device->config.deposits, DEPOSIT_PLAIN, descriptor, &extent->key);
    if (!error)
        return NULL;
    close(descriptor);
    return release_extent(device, step, to, error);
}

static gpupool_error *map_extent(struct device *device, struct step *step,
                                 struct backend_interval to)
{
    gpupool_error *error = device->backend->ops->map(device->backend, to, extent_of(step)->handle);
    if (error)
        return release_extent(device, step, to, error);
    step->outcome = STEP_DONE;
    return NULL;
}

static gpupool_error *run_step(struct device *device, const struct pool *pool, struct step *step)
{
    INVARIANT(step->outcome == STEP_NOT_RUN && (step->from || step->to));
    if (step->from) {
        TRY(device->backend->ops->unmap(device->backend, interval_of(pool, step->from)));
        if (!step->to)
            return release_extent(device, step, interval_of(pool, step->from), NULL);
    } else {
        TRY(create_extent(device, step, interval_of(pool, step->to)));
    }
    return map_extent(device, step, interval_of(pool, step->to));
}

static bool has_created(const struct step *step)
{
    return !step->from && step->outcome == STEP_DONE;
}

/* Each fill waits for the GPU, which beside a busy process is slow, so it takes many extents. */
static gpupool_error *clear_new_extents(struct backend *backend, const struct plan *plan)
{
    struct backend_interval merged[INTERVALS_CLEARED_AT_ONCE];
    size_t count = 0;
    for (const struct step *step = plan->steps; step < plan->steps + plan->count; step++) {
        if (!has_created(step))
            continue;
        struct backend_interval extent = interval_of(plan->pool, step->to);
        if (count && merged[count - 1].address + merged[count - 1].size == extent.address) {
            merged[count - 1].size += extent.size;
            continue;
        }
        if (count == COUNT_OF(merged)) {
            TRY(backend->ops->fill(backend, merged, count, 0));
            count = 0;
        }
        merged[count++] = extent;
    }
    if (count)
        TRY(backend->ops->fill(backend, merged, count, 0));
    return NULL;
}

/* They could not be cleared, and may hold what another process left there. */
static gpupool_error *drop_new_extents(struct device *device, struct plan *plan,
                                       gpupool_error *error)
{
    for (struct step *step = plan->steps; step < plan->steps + plan->count; step++) {
        if (!has_created(step))
            continue;
        struct backend_interval extent = interval_of(plan->pool, step->to);
        step->outcome = STEP_STUCK;
        gpupool_error *failure = device->backend->ops->unmap(device->backend, extent);
        if (failure)
            error = error_first(error, failure);
        else
            error = release_extent(device, step, extent, error);
        progress_note();
    }
    return error;
}

static gpupool_error *run_steps(struct device *device, struct plan *plan)
{
    for (size_t i = 0; i < plan->count; i++) {
        gpupool_error *error = run_step(device, plan->pool, &plan->steps[i]);
        progress_note();
        TRY(error);
    }
    return NULL;
}

/* ---- Committing ---- */

/* Where its extent lies now, or NULL if it is gone or was never made. */
static const struct span *place_after(const struct step *step)
{
    if (step->outcome == STEP_NOT_RUN)
        return step->from;
    if (step->outcome == STEP_STUCK)
        return step->to ? step->to : step->from;
    return step->outcome == STEP_DONE ? step->to : NULL;
}

static void commit(struct device *device, struct plan *plan)
{
    struct ledger *ledger = &device->ledger;
    for (const struct step *step = plan->steps; step < plan->steps + plan->count; step++) {
        struct extent *extent = extent_of(step);
        if (!extent)
            continue;
        const struct span *place = place_after(step);
        uint64_t key = extent->key ? extent->key : plan->pool->key;
        if (!place)
            forget_extent(device, extent);
        else if (key)
            record_extent(ledger, &extent->record, plan->pool, place, key);
        else
            journal_erase(ledger->journal, &extent->record);
    }
    ledger_commit_plan(ledger, plan);
}

gpupool_error *device_run_plan(struct device *device, struct plan *plan)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    device_leave(device);
    gpupool_error *error = run_steps(device, plan), *uncleared = NULL;
    if (!device->backend->creates_zeroed)
        uncleared = clear_new_extents(device->backend, plan);
    if (uncleared)
        uncleared = drop_new_extents(device, plan, uncleared);
    device_reenter(device);
    commit(device, plan);
    return error_first(device_note_error(device, error), device_note_error(device, uncleared));
}

/* ---- For a restore ---- */

gpupool_error *plan_run_alone(struct device *device, struct plan *plan)
{
    INVARIANT(!device->has_thread);
    gpupool_error *error = run_steps(device, plan);
    commit(device, plan);
    return error;
}

static gpupool_error *import_extent(struct device *device, const struct pool *pool,
                                    struct step *step, uint64_t key)
{
    struct backend *backend = device->backend;
    struct backend_interval to = interval_of(pool, step->to);
    int descriptor = deposits_find(device->config.deposits, key);
    if (descriptor < 0 || (backend->is_host_memory && key != pool->key))
        return error_new(STATUS_NOT_FOUND, "the vault does not have it");
    if (!backend->can_keep[to.heap])
        return error_new(STATUS_UNSUPPORTED, "the driver cannot import memory of the %s heap",
                         heap_name(to.heap));
    if (backend->is_host_memory)
        return run_step(device, pool, step);

    TRY(add_extent(device, step));
    struct extent *extent = extent_of(step);
    TRY(count_if_small(device, step));
    TRY(backend->ops->import_extent(backend, to.heap, to.size, descriptor, &extent->handle));
    TRY(map_extent(device, step, to));
    deposits_claim(device->config.deposits, key);
    extent->key = key;
    return NULL;
}

gpupool_error *plan_adopt(struct device *device, struct plan *plan, uint64_t key)
{
    INVARIANT(!device->has_thread && plan->count == 1);
    gpupool_error *error = import_extent(device, plan->pool, plan->steps, key);
    /* An extent that is stuck is neither there nor gone, so only another try can tell. */
    if (plan->steps->outcome == STEP_STUCK && error_is(error, STATUS_INTERNAL))
        error = error_with_status(error, STATUS_UNAVAILABLE);
    commit(device, plan);
    return error;
}
