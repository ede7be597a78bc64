/* The entries dns:NAME:PORT of a client's list. Each stands for the servers at the addresses that
 * its name has now, so servers come and leave as it is looked up. */
#pragma once

#include "client/src/base/state.h"

struct dns_name {
    struct address address;
    char text[4 + ADDRESS_BYTES];
    size_t entry; /* Its position in the client's list. */

    struct shared_lookup *lookup; /* The one under way. */
    uint64_t asked_at;            /* When the latest began, or 0. */
    uint64_t fresh_until;         /* A fan-out before then needs no look-up of its own. */
    gpupool_error *error;         /* Of the latest that ended. */
};

/* ---- With the lock held ---- */

/* Starts to look up each name that is not being looked up already. Returns the time. */
uint64_t dns_names_look_up(gpupool_client *client);

/* Takes in the look-ups that have ended. Returns how many of those that had begun by `asked_at` are
 * still under way, and within the timeout. */
size_t dns_names_collect(gpupool_client *client, uint64_t asked_at);

/* Drops the lock until the first of those ends or is overdue, or until `until`. */
void dns_names_wait(gpupool_client *client, uint64_t asked_at, uint64_t until);

/* Why a name's servers may be missing or out of date, or NULL. */
gpupool_error *dns_name_error(const gpupool_client *client, const struct dns_name *name);

/* How many servers there are now. A name that has none counts as one, which is not reached. */
size_t dns_names_count_servers(const gpupool_client *client);

/* ---- Without it ---- */

/* The same count. If the names have never been looked up, it does that first and waits for them. */
size_t dns_names_look_up_and_count(gpupool_client *client);

/* Once no thread uses the client. */
void dns_names_destroy(gpupool_client *client);
