/* A server of a dns: entry follows its daemon to a new address, if that daemon has a vault. The
 * struct stays the same, and so do its leases, pointers, ordinals and unfinished changes. */
#pragma once

#include "client/src/base/state.h"

static inline bool server_may_move(const struct server *server)
{
    return server->dns_name && server->has_vault;
}

/* With the lock held. If another server of the entry has that address, the two trade places.
 * Without memory nothing happens, and the result is false. */
bool server_move(struct server *server, const struct address *address);

/* ---- Without it ---- */

/* For a server that may move. It looks for its daemon until `until` at most, and tells whether the
 * address has been settled after `since`: the daemon is there now, or else nowhere. */
bool moves_settle(struct server *server, uint64_t since, uint64_t until);

/* For struct rpc_peer. A dead address may swallow calls where it should refuse them. */
void moves_on_silence(void *server, uint64_t silent_for);
