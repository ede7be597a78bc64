/* Asking many servers at once, so that hung ones cost one timeout in all. */
#pragma once

#include "client/src/calls/transport/pending.h"

/* Whom to ask. */
struct fanout_filter {
    bool (*includes)(const struct server *server, const void *context); /* Called under the lock. */
    const void *context;
    bool skips_dns;  /* Otherwise the dns: names are looked up afresh. */
    bool skips_gaps; /* Otherwise a daemon that has a vault is waited for. */
};

#define ALL_SERVERS ((struct fanout_filter){0})

enum { MAX_FANOUT_CALLS = 2 };

/* What one server said, or why it said nothing. */
struct answer {
    struct server *server; /* NULL for a name that could not be looked up. */
    const char *address;   /* Where it was asked. */
    size_t entry;
    gpupool_error *error; /* Of the first call that failed. */
    struct pending_call calls[MAX_FANOUT_CALLS];
    bool is_repeated[MAX_FANOUT_CALLS];
    union {
        void *replies[MAX_FANOUT_CALLS];
        PbListDevicesResponse *reply; /* If the one call is ListDevices. */
    };
    size_t *ordinals; /* Of the reply's devices. */
};

/* In the order of the client's list, and within a name by address. */
struct fanout {
    gpupool_client *client;
    struct answer *answers;
    size_t count;
};

/* Makes the same calls on each server. Destroy the fan-out whatever the result. */
gpupool_error *fanout_ask(gpupool_client *client, struct fanout_filter filter,
                          const struct rpc_unary *calls, size_t call_count, struct fanout *out);
void fanout_destroy(struct fanout *fanout);

/* With the lock held. The later answers move up. */
void fanout_drop(struct fanout *fanout, size_t position);

/* With the lock held. An answer is about an address, so if servers have moved since they were
 * asked, it goes to the one that is there now. It is dropped if none is, or that one has its own.
 */
void fanout_follow_moves(struct fanout *fanout);
/* What a server said at its present address, or NULL. */
const struct answer *fanout_answer_of(const struct fanout *fanout, const struct server *server);

/* For a fan-out of ListDevices. One daemon may answer at several addresses, such as an IPv4 and an
 * IPv6 one. This tells whether the daemon of this answer also gave another that is to be preferred:
 * one from a server of a higher rank, or an earlier one of the same rank. */
bool fanout_is_duplicate(const struct fanout *fanout, const struct answer *answer,
                         int (*rank)(const struct server *));
