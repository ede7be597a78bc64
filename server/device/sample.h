/* What the driver says of its free memory. */
#pragma once

#include "server/device/state.h"

/* Asks the driver, and records the answer. For the device's own thread, with the lock held, which
 * it drops meanwhile. */
void device_sample_free(struct device *device);
/* Only records it. It may also be called before the device's thread has started. */
void device_record_sample(struct device *device, struct sample sample);
