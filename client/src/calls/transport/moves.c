#include "client/src/calls/transport/moves.h"

#include "client/src/base/addresses.h"
#include "client/src/calls/transport/channels.h"
#include "client/src/calls/transport/search.h"

/* A call that hears nothing for this long starts a search, unless one has ended as recently. */
#define SUSPICIOUS_SILENCE (500 * MILLISECOND)

bool server_move(struct server *server, const struct address *address)
{
    gpupool_client *client = server->client;
    struct server *other = addresses_find(client, server->dns_name, address->text);
    if (other == server)
        return true;
    const struct address *new_address = addresses_keep(server, address);
    const struct address *old_address = other ? addresses_keep(other, server->address) : NULL;
    if (!new_address || (other && !old_address))
        return false;
    if (other) {
        channels_follow(other, old_address);
        other->address = old_address;
        other->has_left = server->has_left;
    }
    channels_follow(server, new_address);
    server->address = new_address;
    server->has_left = false;
    client->servers_version++;
    return true;
}

static void on_moved(void *context, const struct address *address)
{
    struct server *server = context;
    client_lock(server->client);
    (void)server_move(server, address);
    client_unlock(server->client);
}

static void take_step(struct server *server, uint64_t until)
{
    struct search_goal goal = {server->instance_id, channels_grpc(server, CHANNEL_CONTROL),
                               on_moved, server};
    search_step(server->search, &goal, until);
}

bool moves_settle(struct server *server, uint64_t since, uint64_t until)
{
    if (search_ended_at(server->search) < since)
        take_step(server, until);
    return search_ended_at(server->search) >= since;
}

void moves_on_silence(void *context, uint64_t silent_for)
{
    struct server *server = context;
    if (!server_may_move(server))
        return;
    uint64_t now = monotonic_ns();
    bool is_suspicious = silent_for >= SUSPICIOUS_SILENCE &&
                         now >= search_ended_at(server->search) + SUSPICIOUS_SILENCE;
    if (is_suspicious || search_is_under_way(server->search))
        take_step(server, now);
}
