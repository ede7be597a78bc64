/* Under gpupool run, the doctor belongs to a job, and may use what that job has reserved. */
#pragma once

#include <gpupool/gpupool.h>
#include <stdint.h>

/* What is left of the reservation that GPUPOOL_LEASES names on this device, or 0 if there is none.
 */
uint64_t parent_lease_room(gpupool_client *client, const gpupool_device_info *device);
