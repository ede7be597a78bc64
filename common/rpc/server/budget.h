/* Shares out what gRPC holds and has yet to do for relayed connections.
 *
 * Each connection's load is charged to its group: its tenant, or all strangers together. Bytes
 * for which the group has no room wait in the peer's socket. If they belong to a large call, that
 * call is refused instead, and gRPC drops them as they come. */
#pragma once

#include "common/rpc/server/http2_connection.h"

enum { MAX_RELAYS = 4 };

struct budget {
    _Atomic uint64_t room_bytes, held_bytes; /* Of all connections together. */
    /* The eventfds of the relays, whose connections may wait for room. Fixed from the start. */
    int wake_signals[MAX_RELAYS];
    size_t wake_signal_count;
};

/* These are for the thread that owns the connection. */

/* From now on its frames pass only as far as the budget allows. */
void budget_add(struct budget *budget, struct http2_connection *http2);

/* Charges the connection's present load to its present group, in place of the last charge. */
void budget_update(struct http2_connection *http2);

/* Takes back all that it was charged. */
void budget_remove(struct http2_connection *http2);
