/* What the device's own thread does on the backend: plans, slabs, clears and samples. Each function
 * is entered with the lock held, and drops it around every call of the backend. */
#include "server/device/device.h"
#include "server/log.h"

enum { RECLAIMED_AT_ONCE = 512, CLEARED_AT_ONCE = 64, TRIMMED_AT_ONCE = 256 };

static bool has_failed(const struct device *device)
{
    return device->books.failure[0] != '\0';
}

void device_take_sample(struct device *device, struct sample sample)
{
    books_set_driver_free(&device->books, sample.free_bytes);
    device->books.activity.bar1_free_bytes = sample.bar1_free_bytes;
}

void device_sample_free(struct device *device)
{
    if (has_failed(device))
        return;
    struct sample sample = {0};
    device_unlock(device);
    gpupool_error *error = device->backend->ops->sample(device->backend, &sample);
    device_lock_last(device);
    if (!error)
        device_take_sample(device, sample);
    error_free(device_note_error(device, error));
}

/* Clears up to `most` of the oldest retired allocations, and returns how many. */
static uint64_t clear_some(struct device *device, uint64_t most)
{
    struct segment segments[CLEARED_AT_ONCE * DIRTY_INTERVALS];
    size_t segment_count = 0, count = 0;
    for (struct allocation *retired = STAILQ_FIRST(&device->books.retired);
         retired && !retired->pins && count < min_u64(most, CLEARED_AT_ONCE);
         retired = STAILQ_NEXT(retired, in_retired), count++) {
        for (size_t i = 0; i < retired->dirty.count; i++) {
            struct interval part = retired->dirty.intervals[i];
            segments[segment_count++] =
                (struct segment){allocation_address(&device->books, retired) + part.start,
                                 part.end - part.start, retired->spec.heap, false};
        }
    }
    if (count == 0) {
        /* A worker is inside the oldest, and signals when its piece is done. */
        uv_cond_wait(&device->wake, &device->lock);
        return 0;
    }

    bool is_clean = false;
    if (!has_failed(device)) {
        device_unlock(device);
        gpupool_error *error =
            device->backend->ops->fill(device->backend, segments, segment_count, 0);
        device_lock_last(device);
        is_clean = !error;
        if (error)
            log_error("device %u cannot clear %zu freed blocks, and will not use them again: %s",
                      device->config.index, count, error->message);
        error_free(device_note_error(device, error));
    }
    for (size_t i = 0; i < count; i++)
        allocation_settle(&device->books, is_clean);
    return count;
}

static struct backend_slab backend_slab_of(const struct slab *slab)
{
    return (struct backend_slab){{slab->address, slab->offsets->size, slab->heap, true},
                                 slab->handle};
}

gpupool_error *device_make_slab(struct device *device, struct slab *slab, int descriptor,
                                uint64_t used_bytes)
{
    struct backend *backend = device->backend;
    struct backend_slab made = backend_slab_of(slab);
    device_unlock(device);
    gpupool_error *error = slab->is_wrapped
                               ? backend->ops->import_slab(backend, &made, descriptor, used_bytes)
                               : backend->ops->create_slab(backend, &made);
    device_lock_last(device);
    slab->address = made.where.address;
    slab->handle = made.handle;
    if (error)
        slab_free(&device->books, slab);
    return device_note_error(device, error);
}

gpupool_error *device_export(struct device *device, const struct slab *slab, int *out)
{
    int descriptor = -1;
    device_unlock(device);
    gpupool_error *error =
        device->backend->ops->export_slab(device->backend, backend_slab_of(slab), &descriptor);
    device_lock_last(device);
    *out = error ? -1 : descriptor;
    return device_note_error(device, error);
}

/* Should the driver keep it, the next sample shows that as another process's use. */
static void release_oldest_slab(struct device *device)
{
    struct backend_slab slab = backend_slab_of(STAILQ_FIRST(&device->books.dropped));
    device_unlock(device);
    gpupool_error *error = device->backend->ops->release_slab(device->backend, slab);
    device_lock_last(device);
    if (error && !has_failed(device))
        log_error("device %u cannot release a mappable or wrapped block: %s", device->config.index,
                  error->message);
    slab_settle(&device->books);
    error_free(device_note_error(device, error));
}

void device_settle(struct device *device)
{
    for (uint64_t due = device->books.unreclaimed_count; due > 0;) {
        uint64_t count = min_u64(due, RECLAIMED_AT_ONCE);
        lease_reclaim(&device->books, count);
        due -= count;
        device_unlock(device);
        device_lock_last(device);
    }
    for (uint64_t due = device->books.retired_count; due > 0;)
        due -= clear_some(device, due);
    for (uint64_t due = device->books.dropped_count; due > 0; due--)
        release_oldest_slab(device);
    device_close_reservations(device);
}

/* Gives back an extent that is not mapped, after `error` or as the step's purpose. */
static gpupool_error *release_extent(struct backend *backend, struct step *step,
                                     struct segment extent, gpupool_error *error)
{
    gpupool_error *failure = backend->ops->release(backend, extent.heap, extent.size, step->handle);
    step->outcome = failure ? STEP_STUCK : step->to ? STEP_DROPPED : STEP_DONE;
    return error_first(error, failure);
}

static gpupool_error *run_step(struct backend *backend, const struct pool *pool, struct step *step)
{
    enum heap_kind heap = pool->heap;
    const struct backend_ops *ops = backend->ops;
    if (step->from) {
        struct segment from = {pool->base + step->from->start, step->from->size, heap, false};
        TRY(ops->unmap(backend, from));
        if (!step->to)
            return release_extent(backend, step, from, NULL);
    }

    struct segment to = {pool->base + step->to->start, step->to->size, heap, false};
    if (!step->from)
        TRY(ops->create(backend, heap, to.size, &step->handle));
    gpupool_error *error = ops->map(backend, to, step->handle);
    if (error)
        return release_extent(backend, step, to, error);
    if (!step->from && !backend->creates_zeroed && (error = ops->fill(backend, &to, 1, 0))) {
        gpupool_error *failure = ops->unmap(backend, to);
        if (!failure)
            return release_extent(backend, step, to, error);
        step->outcome = STEP_STUCK;
        return error_first(error, failure);
    }
    step->outcome = STEP_DONE;
    return NULL;
}

gpupool_error *device_run_plan(struct device *device, struct plan *plan)
{
    gpupool_error *error = NULL;
    device_unlock(device);
    for (size_t i = 0; i < plan->count && !error; i++)
        error = run_step(device->backend, plan->pool, &plan->steps[i]);
    device_lock_last(device);
    books_commit_plan(&device->books, plan);
    return device_note_error(device, error);
}

gpupool_error *device_trim_pool(struct device *device, struct pool *pool, uint64_t idle_since)
{
    for (size_t count = TRIMMED_AT_ONCE; count == TRIMMED_AT_ONCE && !has_failed(device);) {
        struct plan plan;
        TRY(plan_trim(pool, idle_since, TRIMMED_AT_ONCE, &plan));
        if ((count = plan.count))
            TRY(device_run_plan(device, &plan));
    }
    return NULL;
}

gpupool_error *device_trim(struct device *device, uint64_t idle_since)
{
    struct books *books = &device->books;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        TRY(device_trim_pool(device, &books->heaps[heap].pool, idle_since));
    /* Only this thread frees a reservation. */
    for (struct reservation *own = reservation_from(books, 0); own;
         own = reservation_from(books, span_end(own->offsets)))
        TRY(device_trim_pool(device, &own->pool, own->lease ? idle_since : UINT64_MAX));
    return NULL;
}

uint64_t device_reserved_bytes(const struct device *device)
{
    uint64_t total = 0;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        total += heap_reserved_bytes(&device->books.heaps[heap]);
    return total;
}
