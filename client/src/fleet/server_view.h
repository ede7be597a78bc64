/* One server's answer to ListDevices, as the public structs. */
#pragma once

#include "client/src/fleet/fanout.h"

/* The caller frees it with free(). Its text stays in the answer. */
gpupool_error *view_server(const struct answer *answer, gpupool_server_info **out);
