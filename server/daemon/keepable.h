/* What it takes for a device's memory to outlive the daemon. */
#pragma once

#include "server/daemon/daemon.h"

/* For each device before any is prepared, so that a refusal names a ulimit that does for all. */
void keepable_count(struct daemon *daemon, const struct backend *backend,
                    const struct device_config *config);

/* Checks that there are descriptors for the device too, and has its backend prove itself. The error
 * says why it cannot be kept. */
gpupool_error *keepable_prepare(struct daemon *daemon, struct backend *backend,
                                const struct device_config *config);

/* For the extents of all devices that were prepared. False if not all of them may be small. */
bool keepable_set_descriptors_aside(struct daemon *daemon);

/* The driver destroys all exported memory of a GPU that no process has open. So the vault gets an
 * open /dev/nvidiaN for each that the daemon has. */
gpupool_error *keepable_pin_gpus(struct deposits *deposits);
