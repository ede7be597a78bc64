#include "client/src/fleet/moved.h"

#include "client/src/calls/transport/moves.h"

/* The server that knew this answer's daemon at another address, where it no longer answers. */
static struct server *find_former(const struct fanout *fanout, const struct answer *answer)
{
    const gpupool_client *client = fanout->client;
    uint64_t instance_id = answer->reply->instance_id;
    if (!answer->server->dns_name || answer->server->instance_id == instance_id)
        return NULL;
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        if (server->dns_name != answer->server->dns_name || !server_may_move(server) ||
            server->instance_id != instance_id)
            continue;
        const struct answer *own = fanout_answer_of(fanout, server);
        if (!own || own->error || own->reply->instance_id != instance_id)
            return server;
    }
    return NULL;
}

static bool move_one(const struct fanout *fanout)
{
    for (size_t i = 0; i < fanout->count; i++) {
        const struct answer *answer = &fanout->answers[i];
        struct server *former = answer->error ? NULL : find_former(fanout, answer);
        if (former && server_move(former, answer->server->address))
            return true;
    }
    return false;
}

void moved_follow(struct fanout *fanout)
{
    INVARIANT(client_is_locked(fanout->client));
    do
        fanout_follow_moves(fanout);
    while (move_one(fanout));
}
