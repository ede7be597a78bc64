/* Reading the list of servers that a client is given. */
#pragma once

#include "client/src/base/state.h"

/* With the lock held. Adds its servers and its dns: entries. `list` is as for gpupool_connect. */
gpupool_error *server_list_read(gpupool_client *client, const char *list);
