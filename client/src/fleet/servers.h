/* The set of a client's servers. One that has had an ordinal lasts as long as the client. */
#pragma once

#include "client/src/base/state.h"

/* ---- With the lock held ---- */

/* `name` is the dns: entry that the address comes from, or NULL. `host_name` is what the server's
 * certificate must name, and with NULL it is the address's host. */
gpupool_error *servers_add(gpupool_client *client, const struct address *address,
                           const struct dns_name *name, const char *host_name, size_t entry);

/* Lets go of all that it can of the servers that have left. */
void servers_sweep(gpupool_client *client);

/* For a client that is closing: cancels the transfers, and tells the threads to end. */
void servers_stop(gpupool_client *client);

/* ---- Without it ---- */

/* After servers_stop. It destroys the handles of the leases too. */
void servers_destroy(gpupool_client *client);
