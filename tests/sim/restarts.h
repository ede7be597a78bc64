/* Starts the daemon, kills it, and starts it again from its vault, as server/daemon would. */
#pragma once

#include "tests/sim/sim.h"

/* Sets world.device. It can fail only for lack of host memory. */
bool start_first_daemon(void);

/* Kills the daemon wherever its threads are. The next ones may be killed or refuse to start too,
 * until one serves. */
void step_crash(void);

/* For --cache-memory: mostly no cap, and at times a cap or no cache. */
uint64_t pick_cache_bytes(void);
