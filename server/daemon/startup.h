/* Starts a daemon's parts in order, and connects them. */
#pragma once

#include "server/daemon/daemon.h"

/* Makes what everything else needs, once the reloader has its first config. It starts nothing. */
gpupool_error *daemon_init(struct daemon *daemon);

/* The daemon needs stopping after a failure too. */
gpupool_error *daemon_start(struct daemon *daemon);
