/* A server's cleanup thread. It sends the frees that no call has carried, and finishes the changes
 * that no later call has had to. changes.c and frees.c wake it, and call.c starts it. */
#pragma once

#include "client/src/base/state.h"

/* With the lock held. It does nothing if the thread is alive, or the client is closing. */
gpupool_error *cleanup_start(struct server *server);
