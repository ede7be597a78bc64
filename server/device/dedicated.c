#include "server/device/dedicated.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/service/log.h"
#include "server/device/descriptors.h"
#include "server/device/health.h"
#include "server/device/lock.h"

static struct backend_dedicated backend_dedicated_of(const struct dedicated *dedicated)
{
    return (struct backend_dedicated){
        {dedicated->address, dedicated->offsets->size, dedicated->heap, true},
        dedicated->handle,
        dedicated->is_wrapped};
}

/* The backend keeps the descriptor of a memfd that it created. With a vault, there is one more of
 * that, one of wrapped memory, and two of the driver's. */
uint64_t dedicated_descriptor_count(const struct device *device, enum heap_kind heap,
                                    bool is_wrapped)
{
    if (device->config.deposits)
        return is_wrapped ? 1 : 2;
    return !is_wrapped && backend_uses_memfd(device->backend, heap) ? 1 : 0;
}

static uint64_t descriptors_of(const struct device *device, const struct dedicated *dedicated)
{
    return dedicated_descriptor_count(device, dedicated->heap, dedicated->is_wrapped);
}

static gpupool_error *duplicate(int descriptor, int *out)
{
    *out = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (*out < 0)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the daemon cannot open more descriptors: %s; raise its ulimit -n",
                         strerror(errno));
    return NULL;
}

/* ---- The vault. These run without the lock. ---- */

/* Of the wrapped descriptor, or else a new export. */
static gpupool_error *deposit(struct device *device, struct backend_dedicated made,
                              int wrapped_descriptor, uint64_t *out_key)
{
    int descriptor = -1;
    if (made.is_wrapped)
        TRY(duplicate(wrapped_descriptor, &descriptor));
    else
        TRY(device->backend->ops->export_dedicated(device->backend, made, &descriptor));
    gpupool_error *error =
        deposits_put(device->config.deposits, DEPOSIT_PLAIN, descriptor, out_key);
    if (error)
        close(descriptor);
    return error;
}

/* Whoever has a copy of one of the driver's descriptors can put other memory into it. So mappings
 * get copies of a second one, and a restore never trusts that. */
static gpupool_error *keep(struct device *device, struct dedicated *dedicated,
                           int wrapped_descriptor)
{
    struct backend_dedicated made = backend_dedicated_of(dedicated);
    TRY(deposit(device, made, wrapped_descriptor, &dedicated->key));
    if (dedicated->is_wrapped)
        return NULL;
    if (!backend_uses_memfd(device->backend, dedicated->heap))
        return deposit(device, made, -1, &dedicated->export_key);
    dedicated->export_key = dedicated->key;
    return NULL;
}

static gpupool_error *release(struct device *device, const struct dedicated *dedicated)
{
    if (dedicated->export_key && dedicated->export_key != dedicated->key)
        close(deposits_take_back(device->config.deposits, dedicated->export_key));
    if (dedicated->key)
        close(deposits_take_back(device->config.deposits, dedicated->key));
    return device->backend->ops->release_dedicated(device->backend,
                                                   backend_dedicated_of(dedicated));
}

/* It imports the descriptor, or for -1 creates the memory. */
static gpupool_error *obtain(struct backend *backend, struct dedicated *dedicated, int descriptor,
                             uint64_t used_bytes)
{
    struct backend_dedicated made = backend_dedicated_of(dedicated);
    if (descriptor >= 0)
        TRY(backend->ops->import_dedicated(backend, &made, descriptor, used_bytes));
    else
        TRY(backend->ops->create_dedicated(backend, &made));
    dedicated->address = made.where.address;
    dedicated->handle = made.handle;
    return NULL;
}

static gpupool_error *make(struct device *device, struct dedicated *dedicated, int descriptor,
                           uint64_t used_bytes)
{
    TRY(obtain(device->backend, dedicated, dedicated->is_wrapped ? descriptor : -1, used_bytes));
    gpupool_error *error = device->config.deposits ? keep(device, dedicated, descriptor) : NULL;
    if (error)
        return error_first(error, release(device, dedicated));
    return NULL;
}

gpupool_error *dedicated_adopt(struct device *device, struct dedicated *dedicated,
                               uint64_t used_bytes)
{
    struct deposits *deposits = device->config.deposits;
    int descriptor = deposits_find(deposits, dedicated->key);
    if (descriptor < 0 ||
        (!dedicated->is_wrapped && deposits_find(deposits, dedicated->export_key) < 0))
        return error_new(STATUS_NOT_FOUND, "the vault does not have it");
    TRY(obtain(device->backend, dedicated, descriptor, used_bytes));
    deposits_claim(deposits, dedicated->key);
    deposits_claim(deposits, dedicated->export_key);
    descriptors_take_anyway(dedicated->tenant, descriptors_of(device, dedicated));
    return NULL;
}

/* ---- On the device's thread ---- */

gpupool_error *device_make_dedicated(struct device *device, struct dedicated *dedicated,
                                     int descriptor, uint64_t used_bytes)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    gpupool_error *error = descriptors_take(dedicated->tenant, descriptors_of(device, dedicated));
    if (error) {
        dedicated_free(&device->ledger, dedicated);
        return error;
    }
    device_leave(device);
    error = make(device, dedicated, descriptor, used_bytes);
    device_reenter(device);
    if (error) {
        descriptors_give_back(dedicated->tenant, descriptors_of(device, dedicated));
        dedicated_free(&device->ledger, dedicated);
    }
    return device_note_error(device, error);
}

gpupool_error *device_export(struct device *device, const struct dedicated *dedicated, int *out)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    struct backend *backend = device->backend;
    int descriptor = -1;
    gpupool_error *error;
    device_leave(device);
    /* After a restart the memory is an import, which cannot be exported again. */
    if (dedicated->export_key)
        error =
            duplicate(deposits_find(device->config.deposits, dedicated->export_key), &descriptor);
    else
        error =
            backend->ops->export_dedicated(backend, backend_dedicated_of(dedicated), &descriptor);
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
    device_leave(device);
    gpupool_error *error = release(device, oldest);
    device_reenter(device);
    if (error && !device_has_failed(device))
        log_error("device %u cannot release a mappable or wrapped block: %s", device->config.index,
                  error->message);
    descriptors_give_back(oldest->tenant, descriptors_of(device, oldest));
    dedicated_finish_release(&device->ledger);
    error_free(device_note_error(device, error));
}
