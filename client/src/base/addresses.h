/* A server's address. Others read it without the lock, so each that it has had is kept. */
#pragma once

#include "client/src/base/state.h"

/* With the lock held. A copy that lasts as long as the server, or NULL without memory. */
const struct address *addresses_keep(struct server *server, const struct address *address);

void addresses_destroy(struct server *server);

/* With the lock held. The server at that address: among a dns: entry's, or with NULL among those
 * that were given by address. */
struct server *addresses_find(const gpupool_client *client, const struct dns_name *name,
                              const char *address);
