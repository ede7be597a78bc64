/* Uses a device as a program would, and compares every byte.
 *
 * All that it makes belongs to its leases, so even a doctor that is killed leaves nothing for
 * longer than their TTL. Its blocks draw on a reservation, whose pool goes back to the driver, so
 * it leaves no cached memory either. */
#pragma once

#include <gpupool/gpupool.h>

#include "client/cli/commands/doctor/findings.h"

void check_memory(struct findings *findings, gpupool_client *client,
                  const gpupool_server_info *server, const gpupool_device_info *device,
                  bool can_map);
