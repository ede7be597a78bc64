/* Chooses the backend, opens a device on each of its GPUs or on the host, and logs what it found.
 */
#pragma once

#include "server/daemon/daemon.h"

/* After the listeners are open. The node closes the devices, after a failure too. */
gpupool_error *daemon_open_devices(struct daemon *daemon);
