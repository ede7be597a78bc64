#include "server/device/addresses.h"

#include <unistd.h>

#include "server/device/descriptors.h"
#include "server/device/health.h"
#include "server/device/lock.h"

uint64_t pool_descriptor_count(const struct device *device)
{
    return device->config.deposits && device->backend->is_host_memory ? 1 : 0;
}

static gpupool_error *back_with_memfd(struct device *device, uint64_t base, uint64_t size,
                                      uint64_t *key)
{
    struct deposits *deposits = device->config.deposits;
    int descriptor = *key ? deposits_claim(deposits, *key) : -1;
    bool is_new = descriptor < 0;
    TRY(device->backend->ops->back_addresses(device->backend, base, size, &descriptor));
    if (!is_new)
        return NULL;
    gpupool_error *error = deposits_put(deposits, DEPOSIT_PLAIN, descriptor, key);
    if (error)
        close(descriptor);
    return error;
}

gpupool_error *pool_addresses_reserve(struct device *device, enum heap_kind heap,
                                      uint64_t budget_bytes, uint64_t *out_base, uint64_t *key)
{
    struct backend *backend = device->backend;
    uint64_t size = pool_address_bytes(budget_bytes, backend->granule_bytes), base = 0;
    TRY(backend->ops->reserve_addresses(backend, heap, size, &base));
    gpupool_error *error = NULL;
    if (pool_descriptor_count(device))
        error = back_with_memfd(device, base, size, key);
    else
        *key = 0;
    if (error)
        return error_first(error, backend->ops->free_addresses(backend, base, size));
    *out_base = base;
    return NULL;
}

gpupool_error *pool_addresses_free(struct device *device, uint64_t base, uint64_t budget_bytes,
                                   uint64_t key)
{
    struct backend *backend = device->backend;
    if (key)
        close(deposits_take_back(device->config.deposits, key));
    return backend->ops->free_addresses(backend, base,
                                        pool_address_bytes(budget_bytes, backend->granule_bytes));
}

gpupool_error *device_reserve_addresses(struct device *device, struct lease_terms *terms)
{
    INVARIANT(device_is_locked_by_its_thread(device) && terms->pool_key == 0);
    TRY(descriptors_take(terms->tenant, pool_descriptor_count(device)));
    device_leave(device);
    gpupool_error *error = pool_addresses_reserve(device, HEAP_DEVICE, terms->reserve_bytes,
                                                  &terms->pool_base, &terms->pool_key);
    device_reenter(device);
    if (error)
        descriptors_give_back(terms->tenant, pool_descriptor_count(device));
    return device_note_error(device, error);
}

void device_free_addresses(struct device *device, const struct lease_terms *terms)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    device_leave(device);
    gpupool_error *error =
        pool_addresses_free(device, terms->pool_base, terms->reserve_bytes, terms->pool_key);
    device_reenter(device);
    descriptors_give_back(terms->tenant, pool_descriptor_count(device));
    error_free(device_note_error(device, error));
}
