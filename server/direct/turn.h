/* A peer's life, as steps from one phase to the next. It knows nothing of how a loop waits. */
#pragma once

#include "server/direct/peer.h"

/* Takes the connection, unless it gives NULL for lack of memory. */
struct peer *peer_new(struct direct_context *context, struct inbox *inbox,
                      struct connection_table *table, struct connection *connection);
/* For the loop's thread, before the first turn. */
void peer_start(struct peer *peer, const struct interrupter *interrupter);

/* Does at most one call, or one large piece of a copy. STEP_WAITS or STEP_YIELDS. */
enum step_result peer_take_turn(struct peer *peer);

/* Whether a call has begun and has not ended. */
bool peer_has_call(const struct peer *peer);
/* Whether it waits for the daemon itself, and not for the client. */
bool peer_waits_for_operation(const struct peer *peer);
/* Whether a turn would move bytes of its ring. */
bool peer_is_ring_ready(struct peer *peer);

/* Once it has gone. A call that hangs in the driver thus holds no descriptor. */
void peer_close(struct peer *peer);
/* Once it is closed, and has no call. */
void peer_free(struct peer *peer);
