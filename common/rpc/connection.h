/* One gRPC channel to a server, plain or over TLS. For this folder's own files. */
#pragma once

#include <stdatomic.h>

#include "common/rpc/client.h"
#include "common/rpc/core.h"

struct connection {
    grpc_channel *grpc;
    grpc_completion_queue *_Atomic spare_queue;
    _Atomic unsigned references;
    _Atomic bool is_shared; /* More than one call has used it. */
    uint64_t pem_version;   /* 0 unless it shows a client certificate. */
};

/* NULL without memory. */
struct connection *connection_new(const struct rpc_peer *peer);
void connection_unref(struct connection *connection);

/* A queue for one call to pluck. The last that was given back, with nothing pending, is kept. */
grpc_completion_queue *connection_take_queue(struct connection *connection);
void connection_give_queue(struct connection *connection, grpc_completion_queue *queue);

/* Whether the client certificate that it showed may since have been replaced. */
bool connection_is_outdated(const struct connection *connection, const struct rpc_peer *peer);

/* Starts to connect. It takes the credentials. */
grpc_channel *connection_dial(const struct rpc_peer *peer, grpc_channel_credentials *credentials);

/* The library never prints, and gRPC would for each failed handshake. The setting is the whole
 * process's, so it is made only where TLS is used. */
void connection_quieten_handshakes(void);

/* The name that the server's certificate must have. */
const char *connection_server_name(const struct rpc_peer *peer);

/* A deadline of 0 is none. */
gpr_timespec grpc_time(uint64_t deadline);
