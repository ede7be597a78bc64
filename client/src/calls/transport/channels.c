#include "client/src/calls/transport/channels.h"

#include <stdlib.h>

#include "client/src/calls/transport/direct/calls.h"

struct channels {
    struct rpc_peer peer;
    struct rpc_channel *list[CHANNEL_COUNT];
    struct direct_pool direct;
};

gpupool_error *channels_create(struct server *server, const char *host_name,
                               void (*on_silence)(void *server, uint64_t silent_for))
{
    struct channels *channels = calloc(1, sizeof *channels);
    if (!channels)
        return error_no_memory();
    server->channels = channels;
    channels->peer = (struct rpc_peer){server->address, host_name, server->client->credentials,
                                       on_silence, server};
    direct_pool_init(&channels->direct, &channels->peer, server->client->may_go_direct,
                     server->client->may_spin);
    for (size_t i = 0; i < CHANNEL_COUNT; i++)
        TRY(rpc_channel_new(&channels->peer, &channels->list[i]));
    return NULL;
}

void channels_destroy(struct server *server)
{
    if (!server->channels)
        return;
    for (size_t i = 0; i < CHANNEL_COUNT; i++)
        rpc_channel_free(server->channels->list[i]);
    direct_pool_destroy(&server->channels->direct);
    free(server->channels);
}

void channels_hang_up(struct server *server)
{
    for (size_t i = 0; i < CHANNEL_COUNT; i++)
        rpc_channel_hang_up(server->channels->list[i]);
    direct_pool_close_idle(&server->channels->direct);
}

void channels_note_return(struct server *server)
{
    direct_pool_end_pause(&server->channels->direct);
}

const struct rpc_peer *channels_peer(const struct server *server)
{
    return &server->channels->peer;
}

void channels_follow(struct server *server, const struct address *address)
{
    INVARIANT(client_is_locked(server->client));
    server->channels->peer.address = address;
    direct_pool_end_pause(&server->channels->direct);
}

/* Every call and stream starts with one of these two. */

struct rpc_channel *channels_grpc(const struct server *server, enum channel channel)
{
    INVARIANT(!client_is_locked(server->client));
    return server->channels->list[channel];
}

struct direct_pool *channels_direct_pool(const struct server *server)
{
    INVARIANT(!client_is_locked(server->client));
    return &server->channels->direct;
}

gpupool_error *channel_call_once(struct server *server, enum channel channel,
                                 const struct rpc_unary *call, uint64_t deadline,
                                 struct rpc_attempt *attempt, void *out)
{
    gpupool_error *error;
    if (direct_call_once(channels_direct_pool(server), call, deadline, attempt, out, &error))
        return error;
    return rpc_call_once(channels_grpc(server, channel), call, deadline, attempt, out);
}

gpupool_transport channels_find_transport(struct server *server)
{
    struct direct_pool *pool = channels_direct_pool(server);
    struct direct_connection *connection =
        direct_pool_take(pool, DIRECT_write, monotonic_ns() + server->client->timeout);
    if (!connection)
        return GPUPOOL_TRANSPORT_GRPC;
    bool has_ring = link_has_ring(&connection->link);
    direct_pool_give(pool, connection);
    return has_ring ? GPUPOOL_TRANSPORT_SHARED_MEMORY : GPUPOOL_TRANSPORT_DIRECT;
}

gpupool_error *channel_open_stream(struct server *server, enum channel channel, const char *path,
                                   const void *request, struct rpc_attempt *attempt,
                                   struct rpc_stream **out)
{
    return rpc_stream_open(channels_grpc(server, channel), path, request, server->client->timeout,
                           attempt, out);
}
