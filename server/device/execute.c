#include "server/device/execute.h"

#include "server/base/log.h"
#include "server/device/descriptors.h"
#include "server/device/health.h"
#include "server/device/lock.h"

enum { INTERVALS_CLEARED_AT_ONCE = 256 };

void device_record_sample(struct device *device, struct sample sample)
{
    INVARIANT(!device->has_thread || device_is_locked_by_its_thread(device));
    ledger_set_driver_free(&device->ledger, sample.free_bytes);
    device->ledger.activity.bar1_free_bytes = sample.bar1_free_bytes;
    device->other_processes = sample.other_processes;
}

void device_sample_free(struct device *device)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    if (device_has_failed(device))
        return;
    struct sample sample = {0};
    device_leave(device);
    gpupool_error *error = device->backend->ops->sample(device->backend, &sample);
    device_reenter(device);
    if (!error)
        device_record_sample(device, sample);
    error_free(device_note_error(device, error));
}

gpupool_error *device_reserve_addresses(struct device *device, uint64_t reserve_bytes,
                                        uint64_t *out_base)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    struct backend *backend = device->backend;
    uint64_t size = pool_address_bytes(reserve_bytes, backend->granule_bytes);
    device_leave(device);
    gpupool_error *error = backend->ops->reserve_addresses(backend, HEAP_DEVICE, size, out_base);
    device_reenter(device);
    return device_note_error(device, error);
}

void device_free_addresses(struct device *device, uint64_t base, uint64_t reserve_bytes)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    struct backend *backend = device->backend;
    uint64_t size = pool_address_bytes(reserve_bytes, backend->granule_bytes);
    device_leave(device);
    gpupool_error *error = backend->ops->free_addresses(backend, base, size);
    device_reenter(device);
    error_free(device_note_error(device, error));
}

static struct backend_dedicated backend_dedicated_of(const struct dedicated *dedicated)
{
    return (struct backend_dedicated){
        {dedicated->address, dedicated->offsets->size, dedicated->heap, true}, dedicated->handle};
}

/* The daemon keeps the descriptor of a memfd that it created for as long as the memory lasts. */
static bool keeps_descriptor(const struct device *device, const struct dedicated *dedicated)
{
    return !dedicated->is_wrapped && backend_uses_memfd(device->backend, dedicated->heap);
}

gpupool_error *device_make_dedicated(struct device *device, struct dedicated *dedicated,
                                     int descriptor, uint64_t used_bytes)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    struct backend *backend = device->backend;
    struct backend_dedicated made = backend_dedicated_of(dedicated);
    gpupool_error *error = NULL;
    if (keeps_descriptor(device, dedicated))
        error = descriptors_take(dedicated->tenant, 1);
    if (error) {
        dedicated_free(&device->ledger, dedicated);
        return error;
    }
    device_leave(device);
    if (dedicated->is_wrapped)
        error = backend->ops->import_dedicated(backend, &made, descriptor, used_bytes);
    else
        error = backend->ops->create_dedicated(backend, &made);
    device_reenter(device);
    dedicated->address = made.where.address;
    dedicated->handle = made.handle;
    if (error) {
        if (keeps_descriptor(device, dedicated))
            descriptors_give_back(dedicated->tenant, 1);
        dedicated_free(&device->ledger, dedicated);
    }
    return device_note_error(device, error);
}

gpupool_error *device_export(struct device *device, const struct dedicated *dedicated, int *out)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    int descriptor = -1;
    device_leave(device);
    gpupool_error *error = device->backend->ops->export_dedicated(
        device->backend, backend_dedicated_of(dedicated), &descriptor);
    device_reenter(device);
    *out = error ? -1 : descriptor;
    return device_note_error(device, error);
}

/* Should the driver keep it, the next sample shows that as another process's use. */
void device_release_oldest_dedicated(struct device *device)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    INVARIANT(device->ledger.dropped_count > 0);
    const struct dedicated *oldest = STAILQ_FIRST(&device->ledger.dropped);
    struct backend_dedicated dedicated = backend_dedicated_of(oldest);
    device_leave(device);
    gpupool_error *error = device->backend->ops->release_dedicated(device->backend, dedicated);
    device_reenter(device);
    if (error && !device_has_failed(device))
        log_error("device %u cannot release a mappable or wrapped block: %s", device->config.index,
                  error->message);
    if (keeps_descriptor(device, oldest))
        descriptors_give_back(oldest->tenant, 1);
    dedicated_finish_release(&device->ledger);
    error_free(device_note_error(device, error));
}

/* Gives back an extent that is not mapped, after `error` or as the step's purpose. */
static gpupool_error *release_extent(struct backend *backend, struct step *step,
                                     struct backend_interval extent, gpupool_error *error)
{
    gpupool_error *failure = backend->ops->release(backend, extent.heap, extent.size, step->handle);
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

static gpupool_error *run_step(struct backend *backend, const struct pool *pool, struct step *step)
{
    INVARIANT(step->outcome == STEP_NOT_RUN && (step->from || step->to));
    const struct backend_ops *ops = backend->ops;
    if (step->from) {
        TRY(ops->unmap(backend, interval_of(pool, step->from)));
        if (!step->to)
            return release_extent(backend, step, interval_of(pool, step->from), NULL);
    }

    struct backend_interval to = interval_of(pool, step->to);
    if (!step->from)
        TRY(ops->create(backend, to.heap, to.size, &step->handle));
    gpupool_error *error = ops->map(backend, to, step->handle);
    if (error)
        return release_extent(backend, step, to, error);
    step->outcome = STEP_DONE;
    return NULL;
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
static gpupool_error *drop_new_extents(struct backend *backend, struct plan *plan,
                                       gpupool_error *error)
{
    for (struct step *step = plan->steps; step < plan->steps + plan->count; step++) {
        if (!has_created(step))
            continue;
        struct backend_interval extent = interval_of(plan->pool, step->to);
        step->outcome = STEP_STUCK;
        gpupool_error *failure = backend->ops->unmap(backend, extent);
        if (failure)
            error = error_first(error, failure);
        else
            error = release_extent(backend, step, extent, error);
        progress_note();
    }
    return error;
}

gpupool_error *device_run_plan(struct device *device, struct plan *plan)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    struct backend *backend = device->backend;
    gpupool_error *error = NULL;
    device_leave(device);
    for (size_t i = 0; i < plan->count && !error; i++) {
        error = run_step(backend, plan->pool, &plan->steps[i]);
        progress_note();
    }
    gpupool_error *uncleared = NULL;
    if (!backend->creates_zeroed)
        uncleared = clear_new_extents(backend, plan);
    if (uncleared)
        uncleared = drop_new_extents(backend, plan, uncleared);
    device_reenter(device);
    ledger_commit_plan(&device->ledger, plan);
    return error_first(device_note_error(device, error), device_note_error(device, uncleared));
}
