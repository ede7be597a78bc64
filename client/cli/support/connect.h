/* Connects to the servers that the command line or the environment names. */
#pragma once

#include "client/cli/support/context.h"

/* Makes cli->client. If --device is the start of a UUID, it becomes the whole UUID. An error means
 * wrong usage: a server that cannot be reached is reported later, by the command. */
gpupool_error *connect_to_servers(struct cli *cli);
