/* The main thread of a running daemon: its timer, its signals, and the drain before it stops. */
#pragma once

#include "server/daemon/daemon.h"

/* Before any thread starts, so that the main thread alone takes them. */
void main_loop_block_signals(void);

/* Returns when it is time to stop. */
gpupool_error *main_loop_run(struct daemon *daemon);
