/* All of a server's connections. The table shares the process's descriptors among them: it decides
 * whose turn it is to be served, and which connection to shed when there is no room for another.
 *
 * Each connection is in one group, and moves through them in this order:
 *
 *   pending     Accepted, and not yet served. It costs little here, so the acceptor can take a
 *               flood of connections out of a listener's queue, where they would keep others out.
 *   strangers   It has had its turn and is served, but no call on it has shown a tenant.
 *   a tenant's  The latest call on it was that tenant's. */
#pragma once

#include <uv.h>

#include "common/rpc/listener/connection.h"
#include "common/rpc/server.h"

/* The most that one connection may need: its socket, and two more for its protocol. */
enum { DESCRIPTORS_PER_CONNECTION = 3 };

/* What the protocol holds or has yet to do for one connection, or for all those of a group. */
struct load {
    _Atomic uint64_t held_bytes;
    _Atomic uint64_t transient_bytes; /* Those of the held bytes that belong to no open call. */
    _Atomic uint64_t queued_calls;    /* Calls that have come, and that have yet to begin. */
};

/* A group lasts as long as its table. */
struct connection_group {
    void *tenant; /* NULL for the pending and the strangers. */

    /* Under the table's lock. */
    SLIST_ENTRY(connection_group) in_table;
    struct connection_list connections; /* In the order of their `since`. */
    size_t count, count_by_origin[ORIGIN_COUNT];

    /* For the protocol, from any thread. */
    struct load load;
    _Atomic bool awaits_fewer_calls; /* One of its connections waits for `queued_calls` to fall. */
};

struct connection_table {
    const struct rpc_server_config *config;
    size_t descriptors_if_trusted; /* What a connection needs while all peers are trusted. */

    /* The server sets these two at any time. */
    _Atomic bool distrusts_peers; /* It has TLS or tenants. */
    _Atomic size_t descriptor_room;

    uv_mutex_t lock;
    uv_cond_t all_closed;
    struct connection_group pending, strangers;
    SLIST_HEAD(, connection_group) tenants;
    size_t tenant_connection_count;
    size_t open_count; /* Also those that are no longer listed, until their owners close them. */
};

void connection_table_init(struct connection_table *table, const struct rpc_server_config *config,
                           size_t descriptors_if_trusted);
void connection_table_destroy(struct connection_table *table);

/* Whether one more connection may be accepted now. It may shed another for that. */
bool connection_table_make_room(struct connection_table *table);

/* For when the process has no descriptor left: sheds a connection that has no tenant, if it can. */
void connection_table_free_a_descriptor(struct connection_table *table);

/* Adds a new connection to the pending. */
void connection_table_add(struct connection_table *table, struct connection *connection);

/* Chooses which of the pending connections in `ready` is served next, and makes it a stranger. NULL
 * if it is nobody's turn yet. */
struct connection *connection_table_choose_next(struct connection_table *table,
                                                const struct connection_list *ready);

/* Moves a direct connection to its tenant's group, but only if that takes no other's place, since
 * its client can do without it. */
bool connection_table_assign_spare(struct connection_table *table, struct connection *connection,
                                   void *tenant);

/* Notes that a direct connection has had calls of late. */
void connection_table_note_use(struct connection_table *table, struct connection *connection);

/* For its owner: takes the connection out of the table, and closes its socket. */
void connection_table_close(struct connection_table *table, struct connection *connection);

/* Waits until no connection is open, but no longer than `timeout`. */
void connection_table_wait_until_empty(struct connection_table *table, uint64_t timeout);

/* ---- With the table's lock held ---- */

/* Moves the connection to the group of the tenant that is about to begin a call on it, which is
 * NULL for a caller without an identity. Fails if that tenant has its share of connections. */
gpupool_error *connection_table_assign(struct connection_table *table,
                                       struct connection *connection, void *tenant);

/* Shuts the socket down. Its owner then sees the hang-up, and closes it. */
void connection_table_hang_up(struct connection_table *table, struct connection *connection);

/* The same, but it is counted and reported. */
void connection_table_shed(struct connection_table *table, struct connection *connection,
                           const char *reason);
