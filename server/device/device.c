#include "server/device/device.h"

#include <stdlib.h>

#include "common/random.h"
#include "server/device/event_log.h"

static struct ledger_config ledger_config_of(const struct device *device)
{
    const struct backend *backend = device->backend;
    const struct device_config *config = &device->config;
    struct ledger_config result = {
        .device_bytes = backend->properties.total_memory_bytes,
        .headroom_bytes = config->headroom_bytes,
        .granule_bytes = backend->granule_bytes,
        .slack_bytes = backend->slack_bytes,
        .device_index = config->index,
        .device_count = config->count,
        .random = random_u64,
        .on_loss = log_lease_lost,
        .on_eviction = log_name_evicted,
        .on_overrun = log_lease_overrun,
    };
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        if (backend->has_heap[i])
            result.heap_bytes[i] = config->heap_bytes[i];
        result.can_map[i] = backend->can_map[i];
    }
    if (!config->heap_bytes[HEAP_DEVICE] || config->heap_bytes[HEAP_DEVICE] > result.device_bytes)
        result.heap_bytes[HEAP_DEVICE] = result.device_bytes;
    return result;
}

static gpupool_error *reserve_shared_pools(struct device *device)
{
    struct backend *backend = device->backend;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        uint64_t budget = device->ledger.config.heap_bytes[heap];
        if (budget)
            TRY(backend->ops->reserve_addresses(backend, heap,
                                                pool_address_bytes(budget, backend->granule_bytes),
                                                &device->ledger.heaps[heap].pool.base));
    }
    return NULL;
}

/* Leaves the ledger failed if the backend cannot be used. No other thread knows the device yet. */
static void prepare_backend(struct device *device)
{
    struct backend *backend = device->backend;
    if (backend->properties.unavailable_reason[0]) {
        ledger_fail(&device->ledger, backend->properties.unavailable_reason);
        return;
    }
    struct sample sample = {0};
    gpupool_error *error = reserve_shared_pools(device);
    if (!error)
        error = backend->ops->sample(backend, &sample);
    if (error)
        ledger_fail(&device->ledger, error->message);
    error_free(error);
    device_record_sample(device, sample);
}

static gpupool_error *start(struct device *device)
{
    /* Both are started whatever the result, since device_close stops both. */
    gpupool_error *error = workers_start(&device->workers, WORKER_COUNT);
    TRY(error_first(error, workers_start(&device->slow_call_worker, 1)));
    struct ledger_config config = ledger_config_of(device);
    TRY(ledger_init(&device->ledger, &config));
    prepare_backend(device);
    return device_thread_start(device);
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
    device_lock_init(device);
    TAILQ_INIT(&device->waiting_jobs);

    gpupool_error *error = start(device);
    if (error)
        device_close(device);
    else
        *out = device;
    return error;
}

void device_close(struct device *device)
{
    workers_stop(&device->slow_call_worker);
    workers_stop(&device->workers);
    device_thread_stop(device);
    const struct pool *pool = &device->ledger.heaps[HEAP_DEVICE].pool;
    if (pool->base && pool->reserved_bytes == 0)
        error_free(device->backend->ops->free_addresses(device->backend, pool->base,
                                                        pool->arena_bytes * ARENA_COUNT));
    ledger_destroy(&device->ledger);
    device->backend->ops->close(device->backend);
    device_lock_destroy(device);
    free(device);
}

void device_read_counters(struct device *device, struct counters *out)
{
    struct ledger *ledger = device_enter(device);
    ledger_read_counters(ledger, out);
    device_leave(device);
}
