/* What it takes for a device's memory to outlive the daemon. */
#pragma once

#include "server/daemon/daemon.h"

/* Sets aside the descriptors that the device may need, and has its backend prove itself. The error
 * says why it cannot be kept. */
gpupool_error *keepable_prepare(struct daemon *daemon, struct backend *backend,
                                const struct device_config *config);

/* The driver destroys all exported memory of a GPU that no process has open. So the vault gets an
 * open /dev/nvidiaN for each that the daemon has. */
gpupool_error *keepable_pin_gpus(struct deposits *deposits);
