/* Stops a daemon's parts, in the reverse of the order in which they started. */
#pragma once

#include "server/daemon/daemon.h"

enum { STOP_LIMIT_SECONDS = 8 };

/* Any driver call or file system can hang, and the end of the process frees the memory as well. So
 * if it cannot stop everything within the limit, it exits with that status instead of returning. */
void daemon_stop(struct daemon *daemon, int exit_status);
