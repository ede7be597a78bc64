/* Granting reservations, and giving back what ended ones held. For the device's own thread, so no
 * plan is under way that could take the same memory. */
#include "server/device/device.h"

static uint64_t address_bytes(const struct device *device, uint64_t reserve_bytes)
{
    return pool_address_bytes(reserve_bytes, device->backend->granule_bytes);
}

static void free_addresses(struct device *device, uint64_t base, uint64_t reserve_bytes)
{
    device_unlock(device);
    gpupool_error *error = device->backend->ops->free_addresses(
        device->backend, base, address_bytes(device, reserve_bytes));
    device_lock_last(device);
    error_free(device_note_error(device, error));
}

/* Hits may take cache while the lock is dropped, so it looks again after every step. */
static gpupool_error *make_room(struct device *device, const struct lease_terms *terms)
{
    for (;;) {
        struct plan plan;
        device_settle(device);
        TRY(reservation_check(&device->books, terms));
        if (terms->reserve_bytes <= books_room(&device->books, HEAP_DEVICE))
            return NULL;
        TRY(books_plan_room(&device->books, HEAP_DEVICE, terms->reserve_bytes, &plan));
        if (plan.count)
            TRY(device_run_plan(device, &plan));
    }
}

gpupool_error *device_reserve(struct device *device, struct lease_terms terms, struct lease **out)
{
    device_settle(device);
    device_sample_free(device);
    TRY(reservation_check(&device->books, &terms));

    device_unlock(device);
    gpupool_error *error = device->backend->ops->reserve_addresses(
        device->backend, HEAP_DEVICE, address_bytes(device, terms.reserve_bytes), &terms.pool_base);
    device_lock_last(device);
    TRY(device_note_error(device, error));

    if ((error = make_room(device, &terms)) || (error = lease_acquire(&device->books, &terms, out)))
        free_addresses(device, terms.pool_base, terms.reserve_bytes);
    return error;
}

void device_close_reservations(struct device *device)
{
    for (struct reservation *ended; (ended = LIST_FIRST(&device->books.closing));) {
        /* A block that comes back during the trim leaves more to do. */
        gpupool_error *error = NULL;
        for (uint64_t before = UINT64_MAX; !error && ended->pool.reserved_bytes < before;) {
            before = ended->pool.reserved_bytes;
            error = device_trim_pool(device, &ended->pool, UINT64_MAX);
        }
        error_free(error);
        if (reservation_close(ended)) {
            uint64_t base = ended->pool.base, size_bytes = ended->size_bytes;
            reservation_free(&device->books, ended);
            free_addresses(device, base, size_bytes);
        }
    }
}
