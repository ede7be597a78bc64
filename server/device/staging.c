#include "server/device/staging.h"

#include <stdlib.h>

#include "server/device/lock.h"

/* NULL if the tenant has its share. */
static char *take_pinned(struct device *device, const struct tenant *tenant)
{
    INVARIANT(device_is_locked(device));
    size_t held_count = 0, free_count = 0, chosen = 0;
    for (size_t i = 0; i < STAGING_BUFFERS; i++) {
        if (device->staging_holders[i] == tenant)
            held_count++;
        if (!device->staging_holders[i]) {
            free_count++;
            chosen = i;
        }
    }
    if (free_count == 0 || (held_count >= free_count && !tenant->is_alone))
        return NULL;
    device->staging_holders[chosen] = tenant;
    return device->backend->staging + chosen * PIECE_BYTES;
}

char *staging_take(struct device *device, const struct tenant *tenant, size_t size)
{
    INVARIANT(tenant && size <= PIECE_BYTES);
    char *buffer = NULL;
    if (device->backend->staging) {
        device_enter(device);
        buffer = take_pinned(device, tenant);
        device_leave(device);
    }
    return buffer ? buffer : malloc(size);
}

void staging_give(struct device *device, char *buffer)
{
    if (!backend_is_in_staging(device->backend, buffer)) {
        free(buffer);
        return;
    }
    device_enter(device);
    device->staging_holders[(size_t)(buffer - device->backend->staging) / PIECE_BYTES] = NULL;
    device_leave(device);
}
