/* A device whose state outlives the daemon: its journal, and its restore from an earlier one. */
#pragma once

#include "server/core/restore/restore.h"
#include "server/device/state.h"

/* What an earlier daemon has left of a device. */
struct device_past {
    const struct saved *saved;
    uint64_t journal_key;
    struct tenant_hooks tenants;
    struct losses losses; /* The result. */
};

/* Proves that a backend's memory can be kept, or says why it cannot. */
gpupool_error *backend_prepare_keeping(struct backend *backend);

/* ---- For device.c. They come in this order, before the device's thread starts. ---- */

gpupool_error *device_create_journal(struct device *device);
/* Once the shared pools have their addresses. It changes nothing in the vault. */
gpupool_error *device_restore(struct device *device, struct device_past *past);
/* Gives the vault the journal, in place of the one that was restored. */
gpupool_error *device_deposit_journal(struct device *device);
/* Gives back the extents that a lowered budget has no room for. */
gpupool_error *device_release_excess(struct device *device);
void device_close_journal(struct device *device);

/* ---- For anyone. It takes the lock. ---- */

struct keeping_status {
    struct journal_size journal;
    uint64_t restore_count;
    char shortfall[SHORTFALL_BYTES]; /* What a restart would lose, or empty. */
};

struct keeping_status device_keeping_status(struct device *device);
