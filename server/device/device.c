#include "server/device/device.h"

#include <stdlib.h>

#include "common/random.h"
#include "server/base/clock.h"
#include "server/device/event_log.h"

_Static_assert((int)MAX_DEVICES <= (int)ID_SLOTS, "each device needs a slot");

uint64_t device_heap_bytes(const struct backend *backend, const struct device_config *config,
                           enum heap_kind heap)
{
    uint64_t wanted = config->heap_bytes[heap], total = backend->properties.total_memory_bytes;
    if (heap == HEAP_DEVICE)
        return wanted ? min_u64(wanted, total) : total;
    return backend->has_heap[heap] ? wanted : 0;
}

static struct ledger_config ledger_config_of(const struct device *device,
                                             const struct device_past *past)
{
    const struct backend *backend = device->backend;
    const struct device_config *config = &device->config;
    struct ledger_config result = {
        .device_bytes = backend->properties.total_memory_bytes,
        .headroom_bytes = config->headroom_bytes,
        .cache_bytes = round_down(
            min_u64(config->cache_bytes, device_heap_bytes(backend, config, HEAP_DEVICE)),
            backend->granule_bytes),
        .cache_index_bytes = config->cache_index_bytes,
        .granule_bytes = backend->granule_bytes,
        .slack_bytes = backend->slack_bytes,
        .device_index = config->index,
        .id_slot = config->id_slot,
        .random = random_u64,
        .tokens = config->tokens,
        .on_loss = log_lease_lost,
        .on_eviction = log_name_evicted,
        .on_name_loss = log_name_lost,
        .on_overrun = log_lease_overrun,
    };
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        result.heap_bytes[heap] = device_heap_bytes(backend, config, heap);
        result.can_map[heap] = backend->can_map[heap];
        result.saves_small_extents[heap] = config->saves_small_extents && backend->can_keep[heap];
        if (past)
            result.former_heap_bytes[heap] = past->saved->device->layout_bytes[heap];
    }
    return result;
}

static gpupool_error *reserve_shared_pools(struct device *device, const struct device_past *past)
{
    /* No extent of a failed device is restored, so nothing would clear what its memfds hold. */
    bool takes_memfds = past && !past->saved->summary.has_failed;
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        struct pool *pool = &device->ledger.heaps[heap].pool;
        uint64_t budget = ledger_layout_bytes(&device->ledger.config, heap);
        if (budget == 0)
            continue;
        uint64_t key = takes_memfds ? past->saved->device->pool_keys[heap] : 0;
        TRY(pool_addresses_reserve(device, heap, budget, &pool->base, &key));
        pool->key = key;
    }
    return NULL;
}

/* Leaves the ledger failed if the backend cannot be used. What was to be restored is given up only
 * if the device itself has failed. No other thread knows the device yet. */
static gpupool_error *prepare_backend(struct device *device, struct device_past *past)
{
    const char *unavailable_reason = device->backend->properties.unavailable_reason;
    if (*unavailable_reason) {
        ledger_fail(&device->ledger, unavailable_reason);
        return NULL;
    }
    gpupool_error *error = reserve_shared_pools(device, past);
    if (!error && past)
        error = device_restore(device, past);
    if (!error || (past && !error_is(error, STATUS_DEVICE_FAILED)))
        return error;
    ledger_fail(&device->ledger, error->message);
    error_free(error);
    return NULL;
}

static gpupool_error *prepare(struct device *device, struct device_past *past)
{
    /* Both are started whatever the result, since device_close stops both. */
    gpupool_error *error = workers_start(&device->workers, WORKER_COUNT);
    TRY(error_first(error, workers_start(&device->slow_call_worker, 1)));
    if (past && past->saved->device->granule_bytes != device->backend->granule_bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "the driver's granule is not what it was");
    struct ledger_config config = ledger_config_of(device, past);
    TRY(ledger_init(&device->ledger, &config));
    ledger_advance(&device->ledger, lease_clock_now(), wall_ns());
    TRY(device_create_journal(device));
    if (past) {
        device->journal_key = past->journal_key;
        deposits_claim(device->config.deposits, past->journal_key);
    }
    return prepare_backend(device, past);
}

gpupool_error *device_open(struct backend *backend, const struct device_config *config,
                           struct device_past *past, struct device **out)
{
    INVARIANT(!past || config->deposits);
    struct device *device = calloc(1, sizeof *device);
    if (!device) {
        backend->ops->close(backend);
        return error_no_memory();
    }
    device->config = *config;
    device->backend = backend;
    device->journal_descriptor = -1;
    device_lock_init(device);
    TAILQ_INIT(&device->waiting_jobs);
    gpupool_error *error = prepare(device, past);
    if (error)
        device_close(device);
    else
        *out = device;
    return error;
}

/* What was restored is given up only if the device itself has failed. After any other error nothing
 * counts as free until the next sample. */
static void take_first_sample(struct device *device)
{
    struct sample sample = {0};
    if (device->ledger.failure[0])
        return;
    gpupool_error *error = device->backend->ops->sample(device->backend, &sample);
    if (error_is(error, STATUS_DEVICE_FAILED) || (error && device->ledger.restore_count == 0))
        ledger_fail(&device->ledger, error->message);
    error_free(error);
    device_record_sample(device, sample);
}

gpupool_error *device_start(struct device *device)
{
    take_first_sample(device);
    TRY(device_deposit_journal(device));
    TRY(device_release_excess(device));
    device->cache_weight = device->ledger.activity.cache_limit_bytes;
    /* A long restore is not to count against a short TTL. */
    ledger_renew_all(&device->ledger, lease_clock_now());
    return device_thread_start(device);
}

void device_close(struct device *device)
{
    workers_stop(&device->slow_call_worker);
    workers_stop(&device->workers);
    device_thread_stop(device);
    device_close_journal(device);
    struct ledger *ledger = &device->ledger;
    if (device->excess.count)
        plan_commit(&device->excess, ledger->now);
    const struct pool *pool = &ledger->heaps[HEAP_DEVICE].pool;
    if (pool->base && pool->reserved_bytes == 0)
        error_free(pool_addresses_free(device, pool->base,
                                       ledger_layout_bytes(&ledger->config, HEAP_DEVICE), 0));
    while (!LIST_EMPTY(&ledger->mappings))
        mapping_close(ledger, LIST_FIRST(&ledger->mappings));
    device_forget_extents(device);
    ledger_destroy(ledger);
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
