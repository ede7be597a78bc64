/* One gRPC channel to a server, plain or over TLS. A `struct rpc_channel` replaces it after a
 * failure, and each call that uses it has a reference. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/dns.h"
#include "common/rpc/client.h"
#include "common/rpc/grpc_api.h"

struct client_connection {
    const struct rpc_peer *peer;
    const struct address *address; /* The peer's, when this was made. */
    grpc_channel_credentials *security;
    struct dns_lookup *lookup;  /* NULL unless the host is a name. */
    pthread_mutex_t dial_lock;  /* So that only one thread sets `grpc`. */
    grpc_channel *_Atomic grpc; /* NULL until the server's addresses are known. */
    grpc_completion_queue *_Atomic spare_queue;
    _Atomic unsigned references;
    _Atomic bool is_shared; /* More than one call has used it. */
    uint64_t pem_version;   /* 0 unless it shows a client certificate. */
};

/* NULL without memory. */
struct client_connection *client_connection_new(const struct rpc_peer *peer);
void client_connection_unref(struct client_connection *connection);

/* The same with other credentials than the peer's, which it takes. */
struct client_connection *client_connection_new_with(const struct rpc_peer *peer,
                                                     grpc_channel_credentials *security);

/* Its channel, or NULL if the server's name is still being looked up at `deadline`. If the look-up
 * failed, every call on the channel fails with its error. */
grpc_channel *client_connection_await(struct client_connection *connection, uint64_t deadline);

/* A queue for one call to pluck. The last that was given back, with nothing pending, is kept. */
grpc_completion_queue *client_connection_take_queue(struct client_connection *connection);
void client_connection_give_queue(struct client_connection *connection,
                                  grpc_completion_queue *queue);

/* Whether the client certificate that it showed may since have been replaced. */
bool client_connection_is_outdated(const struct client_connection *connection,
                                   const struct rpc_peer *peer);

/* The library never prints, and gRPC would for each failed handshake. The setting is the whole
 * process's, so with gRPC 1.51, which is otherwise quiet, it is made only where TLS is used. */
void silence_grpc_log(void);

/* A deadline of 0 is none. */
gpr_timespec grpc_time(uint64_t deadline);
