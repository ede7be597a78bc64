#include "server/device/device.h"

#include <sched.h>
#include <stdlib.h>

#include "common/limits.h"
#include "common/random.h"
#include "common/text.h"
#include "server/device/clock.h"
#include "server/device/report.h"
#include "server/log.h"

#define UPKEEP_INTERVAL (250 * MILLISECOND)

struct books *device_lock(struct device *device)
{
    device->arrivals++;
    uv_mutex_lock(&device->lock);
    device->admissions++;
    books_advance(&device->books, lease_clock_now(), wall_ns());
    return &device->books;
}

void device_lock_last(struct device *device)
{
    for (uint64_t ahead = device->arrivals; device->admissions < ahead;)
        sched_yield();
    device_lock(device);
}

static bool has_backlog(const struct device *device)
{
    const struct books *books = &device->books;
    return books->retired_count || books->unreclaimed_count || books->dropped_count ||
           !LIST_EMPTY(&books->closing);
}

void device_unlock(struct device *device)
{
    bool is_needed = has_backlog(device) || device->job_count;
    uv_mutex_unlock(&device->lock);
    if (is_needed)
        uv_cond_signal(&device->wake);
}

void device_read_counters(struct device *device, struct counters *out)
{
    books_read_counters(device_lock(device), out);
    device_unlock(device);
}

void device_submit(struct device *device, struct job *job)
{
    device_lock(device);
    STAILQ_INSERT_TAIL(&device->jobs, job, in_queue);
    device->job_count++;
    device_unlock(device);
}

gpupool_error *device_note_error(struct device *device, gpupool_error *error)
{
    if (error_is(error, STATUS_DEVICE_FAILED) && !device->books.failure[0]) {
        log_error("device %u has failed and its leases are lost; restart the daemon: %s",
                  device->config.index, error->message);
        books_fail(&device->books, error->message);
        device->has_failed_in_service = true;
    }
    return error;
}

/* Between jobs no batch or plan is open, so the books must balance. */
static void check_books(struct device *device)
{
#ifdef GPUPOOL_CHECK_INVARIANTS
    const char *fault = books_check(&device->books);
    if (fault) {
        log_error("the books of device %u are wrong: %s", device->config.index, fault);
        abort();
    }
#else
    (void)device;
#endif
}

static void run_next_job(struct device *device)
{
    struct job *job = STAILQ_FIRST(&device->jobs);
    STAILQ_REMOVE_HEAD(&device->jobs, in_queue);
    device->job_count--;
    gpupool_error *error = job->run(job);
    device_unlock(device);
    job->done(job, error);
    device_lock_last(device);
}

static void keep_up(struct device *device)
{
    check_books(device);
    device_sample_free(device);
    /* Another process may have taken memory that was promised. */
    struct plan plan;
    gpupool_error *error =
        device->books.failure[0] ? NULL : books_plan_room(&device->books, HEAP_DEVICE, 0, &plan);
    if (!error && !device->books.failure[0] && plan.count)
        error = device_run_plan(device, &plan);
    if (!error && device->books.now >= device->config.idle_trim)
        error = device_trim(device, device->books.now - device->config.idle_trim);
    if (error)
        log_warning("device %u cannot trim its cache: %s", device->config.index, error->message);
    error_free(error);
}

static void serve(void *argument)
{
    struct device *device = argument;
    uint64_t upkeep_at = 0;
    device_lock(device);
    while (!device->is_stopping || device->job_count) {
        if (monotonic_ns() >= upkeep_at) {
            keep_up(device);
            upkeep_at = monotonic_ns() + UPKEEP_INTERVAL;
        } else if (device->job_count) {
            run_next_job(device);
        } else if (has_backlog(device)) {
            device_settle(device);
        } else {
            uv_cond_timedwait(&device->wake, &device->lock,
                              subtract_floor(upkeep_at, monotonic_ns()));
            books_advance(&device->books, lease_clock_now(), wall_ns());
        }
    }

    books_clear(&device->books);
    device_settle(device);
    error_free(device_trim(device, UINT64_MAX));
    device_settle(device);
    check_books(device);
    device_unlock(device);
}

/* Leaves the books failed if the backend cannot be used. */
static void prepare_backend(struct device *device)
{
    struct backend *backend = device->backend;
    if (backend->properties.unavailable_reason[0]) {
        books_fail(&device->books, backend->properties.unavailable_reason);
        return;
    }
    struct sample sample = {0};
    gpupool_error *error = NULL;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT && !error; heap++) {
        uint64_t budget = device->books.config.heap_bytes[heap];
        if (budget)
            error = backend->ops->reserve_addresses(
                backend, heap, pool_address_bytes(budget, backend->granule_bytes),
                &device->books.heaps[heap].pool.base);
    }
    if (!error)
        error = backend->ops->sample(backend, &sample);
    if (error)
        books_fail(&device->books, error->message);
    error_free(error);
    device_take_sample(device, sample);
}

gpupool_error *device_open(struct backend *backend, const struct device_config *config,
                           struct device **out)
{
    struct device *device = calloc(1, sizeof *device);
    if (!device) {
        backend->ops->close(backend);
        return error_no_memory();
    }
    device->config = *config;
    device->backend = backend;
    uv_mutex_init(&device->lock);
    uv_cond_init(&device->wake);
    STAILQ_INIT(&device->jobs);

    struct books_config books_config = {
        .headroom_bytes = config->headroom_bytes,
        .granule_bytes = backend->granule_bytes,
        .device_index = config->index,
        .device_count = config->count,
        .random = random_u64,
        .on_loss = report_loss,
        .slack_bytes = backend->slack_bytes,
    };
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        books_config.heap_bytes[i] = backend->has_heap[i] ? config->heap_bytes[i] : 0;
        books_config.can_map[i] = backend->can_map[i];
    }
    books_config.heap_bytes[HEAP_DEVICE] = backend->properties.total_memory_bytes;
    gpupool_error *error = workers_start(&device->workers);
    if (!error)
        error = books_init(&device->books, &books_config);
    if (!error) {
        prepare_backend(device);
        device->has_thread = uv_thread_create(&device->thread, serve, device) == 0;
        if (!device->has_thread)
            error = error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot start a thread");
    }
    if (error)
        device_close(device);
    else
        *out = device;
    return error;
}

void device_close(struct device *device)
{
    workers_stop(&device->workers);
    if (device->has_thread) {
        device_lock(device);
        device->is_stopping = true;
        uv_cond_signal(&device->wake);
        device_unlock(device);
        uv_thread_join(&device->thread);
    }
    const struct pool *pool = &device->books.heaps[HEAP_DEVICE].pool;
    if (pool->base && pool->reserved_bytes == 0)
        error_free(device->backend->ops->free_addresses(device->backend, pool->base,
                                                        pool->arena_bytes * ARENA_COUNT));
    books_destroy(&device->books);
    device->backend->ops->close(device->backend);
    uv_cond_destroy(&device->wake);
    uv_mutex_destroy(&device->lock);
    free(device);
}
