/* A connection that gRPC serves, and how a call finds the one that it came on.
 *
 * gRPC gets a connection in one of two ways. Where there is neither TLS nor a tenant, the socket
 * itself is handed over, and a relay only waits for its end. Any other is relayed: gRPC gets one
 * end of a socket pair, and a relay moves the bytes between the other end and the peer's socket. */
#pragma once

#include "common/rpc/grpc_api.h"
#include "common/rpc/listener/connection_table.h"
#include "common/rpc/server/frames.h"
#include "common/tree.h"

/* gRPC 1.51 calls a peer "fd:N", and keeps N open while a call lives. Later releases close it
 * early, so that only a relay's label can tell which connection a call came on. */
#define CAN_HAND_OVER (!IS_NEWER_GRPC)

/* The socket, and gRPC's copy of it. */
enum { HANDED_OVER_DESCRIPTORS = 2 };
/* What each direction of a tenant's socket pair buffers. */
enum { PAIR_BUFFER_BYTES = MIB };

/* Bytes that could not go on yet. It is empty when `memory`, which is from malloc, is NULL. */
struct backlog {
    uint8_t *memory;
    struct byte_cursor left;
};

/* One of the two descriptors that a relay watches. */
struct side {
    struct http2_connection *http2;
    int fd;
    uint32_t events; /* As epoll has them. */
    struct backlog unsent;
};

struct http2_connection {
    _Atomic unsigned references; /* Its relay's, and one for each call. */

    /* Fixed once gRPC has it. */
    struct connection *connection; /* Which it owns. */
    struct http2_connections *all;
    bool is_handed_over;
    uint64_t key; /* What its calls find it by. */

    /* Under the connection table's lock. */
    bool can_be_found;
    RB_ENTRY(http2_connection) in_keys;
    LIST_HEAD(, rpc_call) calls;

    /* For any thread. */
    _Atomic bool awaits_call; /* Its relay wants to be woken when a call begins. */
    int relay_wake_signal;    /* The relay sets it before `awaits_call` is ever true. */
    _Atomic uint32_t last_begun_stream_id;

    /* For relay.c. */
    TAILQ_ENTRY(http2_connection) in_relay, in_waiting;
    struct side peer_side, grpc_side;
    struct frames frames;
    struct backlog unchecked; /* Bytes of the peer's that `frames` has not let through. */
    enum { RELAY_OPEN, RELAY_DRAINING, RELAY_ENDED } state;
    bool is_waiting; /* For room in the budget. */
    bool has_large_buffers;

    /* For budget.c, on the relay's thread. */
    struct budget *budget;
    struct connection_group *charged_group;
    struct load charged;
    uint32_t last_dequeued_stream_id;
    uint64_t dequeued_at;
};

TAILQ_HEAD(http2_list, http2_connection);

struct http2_connections {
    struct connection_table *table;
    RB_HEAD(key_tree, http2_connection) by_key; /* Under the table's lock. */
};

/* Takes the connection, and gives the descriptor that gRPC is to serve. After a failure it gives
 * the errno, and the connection is still the caller's. */
int http2_open(struct http2_connections *all, struct connection *connection, bool hands_over,
               struct http2_connection **out, int *out_grpc_fd);

/* For its relay, which gives up its reference by this. Nothing may be charged to it any more. */
void http2_close(struct http2_connection *http2);

/* A reference to the connection that a new call came on, or NULL if that is closed. */
struct http2_connection *http2_find(struct http2_connections *all, grpc_call *call,
                                    const grpc_metadata_array *headers, uint32_t *out_stream_id);
void http2_unref(struct http2_connection *http2);

/* Wakes its relay, if that has bytes which wait for a call to begin. */
void http2_note_call_begun(struct http2_connection *http2);

/* For a server that has gained tenants, and cannot bound what these connections send. */
void http2_shed_handed_over(struct http2_connections *all);
void http2_hang_up_all(struct http2_connections *all);
