/* Whether a device can serve. A failure ends its leases for good. A hang costs no lease, since the
 * driver may yet answer. */
#pragma once

#include "server/device/state.h"

struct device_health {
    bool is_ready, is_live;
};

/* Notices and logs that a hang has begun or ended. Something must call it several times a second.
 * It takes the lock. */
struct device_health device_check_health(struct device *device);

/* With the lock held. It is empty for a device that works. */
const char *device_unavailable_reason(const struct device *device);

/* With the lock held: passes on a backend's error, after failing the device if it is fatal. */
gpupool_error *device_note_error(struct device *device, gpupool_error *error);
