/* The set of a client's servers: those that it was given, and those that its dns: names stand for.
 * A server that has had an ordinal lasts as long as the client. */
#pragma once

#include "client/src/client.h"
#include "client/src/lookup.h"

/* An entry dns:NAME:PORT. */
struct fleet_name {
    struct address address;
    char text[4 + ADDRESS_BYTES];
    size_t entry; /* Its place in the client's list. */

    struct lookup *lookup; /* The one under way. */
    uint64_t asked_at;     /* When the latest began, or 0. */
    uint64_t fresh_until;  /* A survey before then needs no look-up of its own. */
    gpupool_error *error;  /* Of the latest that ended. */
};

/* `list` is as for gpupool_connect. */
gpupool_error *servers_configure(gpupool_client *client, const char *list);

/* Once the client is closing. */
void servers_destroy(gpupool_client *client);

/* ---- With the lock held ---- */

/* How many servers there are now. A name that has none counts as one, not reached. */
size_t servers_present(const gpupool_client *client);

/* Starts to look up each name that is not being looked up already. Returns the time. */
uint64_t servers_look_up(gpupool_client *client);

/* Takes in the look-ups that have ended. True if one that had begun by `asked_at` is still under
 * way and within the timeout. */
bool servers_await_names(gpupool_client *client, uint64_t asked_at);

/* Why a name's servers may be missing or out of date, or NULL. */
gpupool_error *servers_name_error(const gpupool_client *client, const struct fleet_name *name);

/* Lets go of all that it can of the servers that have left. */
void servers_sweep(gpupool_client *client);

/* ---- Without it ---- */

/* How long to leave a look-up alone before asking after it again. */
void servers_nap(void);

/* With the lock held. */
void server_wake_threads(struct server *server);
