/* Allocating and freeing: hits at once, misses through the device's thread. */
#include "server/device/device.h"

static bool is_placed(const struct batch *batch)
{
    return batch->placed == batch->count;
}

static gpupool_error *place_all(struct allocate_job *job, bool *out_driver_refused)
{
    struct device *device = job->device;
    struct batch *batch = &job->batch;
    *out_driver_refused = false;
    for (bool has_sampled = false;;) {
        TRY(batch_place(&device->books, batch));
        if (is_placed(batch))
            return NULL;
        if (!has_sampled) {
            /* The lock is dropped meanwhile, so look again before planning. */
            device_sample_free(device);
            has_sampled = true;
            continue;
        }
        struct plan plan;
        struct slab *slab;
        TRY(batch_plan(&device->books, batch, &plan, &slab));
        gpupool_error *error = slab         ? device_make_slab(device, slab, job->descriptor,
                                                               batch->items[batch->placed]->spec.size_bytes)
                               : plan.count ? device_run_plan(device, &plan)
                                            : NULL;
        if (slab && !error)
            batch_take_slab(&device->books, batch, slab);
        *out_driver_refused = error_is(error, STATUS_OUT_OF_MEMORY);
        TRY(error);
    }
}

static gpupool_error *run_miss(struct job *job)
{
    struct allocate_job *allocate = CONTAINER_OF(job, struct allocate_job, job);
    struct device *device = allocate->device;
    struct batch *batch = &allocate->batch;

    gpupool_error *error = NULL;
    /* By the second try, another process's memory has been sampled and late frees have come back.
     * If the driver still refuses what it calls free, only the cache is left. */
    for (int tries = 1;; tries++) {
        bool driver_refused;
        device_settle(device);
        error = place_all(allocate, &driver_refused);
        if (!error_is(error, STATUS_OUT_OF_MEMORY) || batch->keeps_to_cache ||
            (tries > 1 && !driver_refused))
            break;
        error_free(error);
        batch_abort(&device->books, batch);
        batch->keeps_to_cache = tries > 1;
    }
    if (!error)
        error = batch_commit(&device->books, batch, allocate->ids);
    batch_abort(&device->books, batch);
    if (!error_is(error, STATUS_OUT_OF_MEMORY))
        return error;
    error_free(error);
    return batch_refuse(&device->books, batch);
}

void device_allocate(struct allocate_job *job)
{
    struct books *books = device_lock(job->device);
    gpupool_error *error = batch_place(books, &job->batch);
    bool is_miss = !error && !is_placed(&job->batch);
    if (!error && !is_miss)
        error = batch_commit(books, &job->batch, job->ids);
    batch_abort(books, &job->batch);
    device_unlock(job->device);

    job->job.run = run_miss;
    if (is_miss)
        device_submit(job->device, &job->job);
    else
        job->job.done(&job->job, error);
}

void device_free(struct device *device, const struct tenant *viewer, uint64_t lease_id,
                 const uint64_t *ids, size_t count)
{
    struct books *books = device_lock(device);
    struct lease *lease = lease_find(books, viewer, lease_id);
    for (size_t i = 0; lease && i < count; i++)
        allocation_let_go(books, lease, ids[i]);
    device_unlock(device);
}
