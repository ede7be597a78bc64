#include "client/src/calls/transport/channels.h"

#include <stdlib.h>

struct channels {
    struct rpc_peer peer;
    struct rpc_channel *list[CHANNEL_COUNT];
};

gpupool_error *channels_create(struct server *server, const char *host_name)
{
    struct channels *channels = calloc(1, sizeof *channels);
    if (!channels)
        return error_no_memory();
    server->channels = channels;
    channels->peer = (struct rpc_peer){&server->address, host_name, server->client->credentials};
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
    free(server->channels);
}

void channels_hang_up(struct server *server)
{
    for (size_t i = 0; i < CHANNEL_COUNT; i++)
        rpc_channel_hang_up(server->channels->list[i]);
}

/* Every call and stream starts here. */
static struct rpc_channel *channel_for_call(const struct server *server, enum channel channel)
{
    INVARIANT(!client_is_locked(server->client));
    return server->channels->list[channel];
}

gpupool_error *channel_call(struct server *server, enum channel channel,
                            const struct rpc_unary *call, uint64_t deadline, void *out)
{
    struct rpc_stream *stream =
        rpc_call_begin_until(channel_for_call(server, channel), call, deadline);
    return rpc_call_end(stream, call, out);
}

gpupool_error *channel_call_once(struct server *server, enum channel channel,
                                 const struct rpc_unary *call, uint64_t deadline,
                                 struct rpc_attempt *attempt, void *out)
{
    return rpc_call_once(channel_for_call(server, channel), call, deadline, attempt, out);
}

struct pending_call pending_call_begin(struct server *server, const struct rpc_unary *call,
                                       uint64_t deadline)
{
    struct rpc_channel *channel = channel_for_call(server, CHANNEL_CONTROL);
    return (struct pending_call){rpc_call_begin_until(channel, call, deadline), call};
}

bool pending_call_wait(const struct pending_call *pending, uint64_t until)
{
    INVARIANT(pending_call_is_under_way(pending));
    return rpc_call_wait(pending->stream, until);
}

gpupool_error *pending_call_end(struct pending_call *pending, void *out)
{
    gpupool_error *error = rpc_call_end(pending->stream, pending->call, out);
    pending->stream = NULL;
    return error;
}

gpupool_error *channel_open_stream(struct server *server, enum channel channel, const char *path,
                                   const void *request, struct rpc_attempt *attempt,
                                   struct rpc_stream **out)
{
    return rpc_stream_open(channel_for_call(server, channel), path, request,
                           server->client->timeout, attempt, out);
}
