#include "server/device/keeping.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/service/log.h"
#include "server/device/addresses.h"
#include "server/device/dedicated.h"
#include "server/device/descriptors.h"
#include "server/device/lock.h"
#include "server/device/plans.h"

gpupool_error *backend_prepare_keeping(struct backend *backend)
{
    struct journal *trial = NULL;
    int descriptor = -1;
    TRY(journal_create(&trial, &descriptor));
    journal_close(trial);
    close(descriptor);
    return backend->ops->make_keepable(backend);
}

/* ---- The journal ---- */

gpupool_error *device_create_journal(struct device *device)
{
    if (!device->config.deposits)
        return NULL;
    return journal_create(&device->ledger.journal, &device->journal_descriptor);
}

static void record_device(struct device *device)
{
    struct ledger *ledger = &device->ledger;
    const struct backend *backend = device->backend;
    struct stored_device stored = {.instance_id = device->config.instance_id,
                                   .id_slot = device->config.id_slot,
                                   .is_host = backend->is_host_memory,
                                   .granule_bytes = backend->granule_bytes};
    for (enum heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        stored.layout_bytes[heap] = ledger_layout_bytes(&ledger->config, heap);
        stored.pool_keys[heap] = ledger->heaps[heap].pool.key;
    }
    const char *uuid = backend->properties.uuid;
    const struct iovec parts[] = {{&stored, sizeof stored}, {(char *)uuid, strlen(uuid) + 1}};
    journal_write(ledger->journal, &device->record, RECORD_DEVICE, parts, COUNT_OF(parts));
}

gpupool_error *device_deposit_journal(struct device *device)
{
    struct deposits *deposits = device->config.deposits;
    if (!deposits)
        return NULL;
    record_device(device);
    ledger_commit_records(&device->ledger);
    if (device->journal_key) {
        int old = deposits_replace(deposits, device->journal_key, device->journal_descriptor);
        /* A vault that has stalled may still have it, and from here on it is out of date. */
        journal_abandon_file(old);
        close(old);
    } else {
        TRY(deposits_put(deposits, DEPOSIT_JOURNAL, device->journal_descriptor,
                         &device->journal_key));
    }
    device->journal_descriptor = -1;
    return NULL;
}

void device_close_journal(struct device *device)
{
    journal_close(device->ledger.journal);
    device->ledger.journal = NULL;
    if (device->journal_descriptor >= 0)
        close(device->journal_descriptor);
}

/* ---- Restoring ---- */

/* A driver that refuses a descriptor has lost its memory, as after a reset of the GPU. But what is
 * refused for lack of something may come back at the next try, and must not be given up. */
static gpupool_error *lost_if_refused(const struct device *device, gpupool_error *error)
{
    if (!error_is(error, STATUS_INTERNAL) && !error_is(error, STATUS_INVALID_ARGUMENT))
        return error;
    const struct log_field fields[] = {{"device", NULL, device->config.index},
                                       {"message", error->message, 0}};
    log_event("import_failed", fields, COUNT_OF(fields));
    return error_with_status(error, STATUS_NOT_FOUND);
}

static gpupool_error *adopt_addresses(void *state, struct lease_terms *terms)
{
    struct device *device = state;
    TRY(pool_addresses_reserve(device, HEAP_DEVICE, terms->reserve_bytes, &terms->pool_base,
                               &terms->pool_key));
    descriptors_take_anyway(terms->tenant, pool_descriptor_count(device));
    return NULL;
}

static gpupool_error *adopt_extent(void *state, struct plan *plan, uint64_t key)
{
    gpupool_error *error = lost_if_refused(state, plan_adopt(state, plan, key));
    /* Another try would meet the same ulimit. */
    if (error_is(error, STATUS_LIMIT_EXCEEDED))
        return error_with_status(error, STATUS_INVALID_ARGUMENT);
    return error;
}

static gpupool_error *release_extents(void *state, struct plan *plan)
{
    return plan_run_alone(state, plan);
}

static gpupool_error *adopt_dedicated(void *state, struct dedicated *dedicated, uint64_t used_bytes)
{
    return lost_if_refused(state, dedicated_adopt(state, dedicated, used_bytes));
}

static gpupool_error *adopt_connection(void *state, uint64_t key)
{
    const struct device *device = state;
    if (deposits_claim(device->config.deposits, key) < 0)
        return error_new(STATUS_NOT_FOUND, "the vault does not have it");
    return NULL;
}

gpupool_error *device_restore(struct device *device, struct device_past *past)
{
    const struct memory_hooks memory = {device,          adopt_addresses, adopt_extent,
                                        release_extents, adopt_dedicated, adopt_connection};
    return ledger_restore(&device->ledger, past->saved, past->tenants, memory, &past->losses,
                          &device->excess);
}

gpupool_error *device_release_excess(struct device *device)
{
    if (device->excess.count == 0)
        return NULL;
    gpupool_error *error = plan_run_alone(device, &device->excess);
    if (!error_is(error, STATUS_DEVICE_FAILED))
        return error;
    ledger_fail(&device->ledger, error->message);
    error_free(error);
    return NULL;
}

/* ---- Its status ---- */

static void find_shortfall(const struct device *device, char out[SHORTFALL_BYTES])
{
    const struct ledger *ledger = &device->ledger;
    if (journal_is_abandoned(ledger->journal))
        (void)snprintf(out, SHORTFALL_BYTES, "the journal of device %u has run out of addresses",
                       device->config.index);
    for (size_t heap = 0; heap < HEAP_COUNT && !*out; heap++)
        if (ledger->heaps[heap].usage.count && !device->backend->can_keep[heap])
            (void)snprintf(out, SHORTFALL_BYTES,
                           "device %u has memory of the %s heap in use, which no vault can keep",
                           device->config.index, heap_name(heap));
}

struct keeping_status device_keeping_status(struct device *device)
{
    struct keeping_status status = {0};
    const struct ledger *ledger = device_enter(device);
    if (ledger->journal) {
        status.journal = journal_size(ledger->journal);
        status.restore_count = ledger->restore_count;
        find_shortfall(device, status.shortfall);
    }
    device_leave(device);
    return status;
}
