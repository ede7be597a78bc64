#include "client/src/fleet/servers.h"

#include <stdlib.h>

#include "client/src/base/addresses.h"
#include "client/src/base/background.h"
#include "client/src/base/parents.h"
#include "client/src/calls/changes.h"
#include "client/src/calls/transport/channels.h"
#include "client/src/calls/transport/moves.h"
#include "client/src/calls/transport/search.h"
#include "client/src/memory/leases.h"
#include "client/src/memory/transfer_thread.h"

/* Does the same to each of a server's threads. */
static void for_each_thread(struct server *server, void (*act)(struct background *))
{
    act(&server->transfer_thread);
    act(&server->renewal_thread);
    act(&server->cleanup_thread);
}

static void server_free(struct server *server)
{
    INVARIANT(LIST_EMPTY(&server->leases) && TAILQ_EMPTY(&server->changes));
    INVARIANT(STAILQ_EMPTY(&server->transfer_jobs));
    INVARIANT(server->fanout_count == 0);
    for_each_thread(server, background_destroy);
    pthread_cond_destroy(&server->changes_progressed);
    error_free(server->last_error);
    search_free(server->search);
    channels_destroy(server);
    addresses_destroy(server);
    free(server);
}

static gpupool_error *set_address(struct server *server, const struct address *address,
                                  const char *host_name)
{
    server->address = addresses_keep(server, address);
    if (!server->address)
        return error_no_memory();
    uint64_t instance_id = parents_vault_at(address);
    server_note_daemon(server, instance_id, instance_id != 0);
    if (!server->dns_name)
        return channels_create(server, server->address->host, NULL);
    TRY(channels_create(server, host_name, moves_on_silence));
    server->search = search_new(channels_peer(server));
    return server->search ? NULL : error_no_memory();
}

gpupool_error *servers_add(gpupool_client *client, const struct address *address,
                           const struct dns_name *name, const char *host_name, size_t entry)
{
    INVARIANT(client_is_locked(client));
    struct server **servers =
        reallocarray(client->servers, client->server_count + 1, sizeof(struct server *));
    if (!servers)
        return error_no_memory();
    client->servers = servers;
    struct server *server = malloc(sizeof *server);
    if (!server)
        return error_no_memory();
    client->servers_version++;
    *server = (struct server){
        .client = client,
        .dns_name = name,
        .entry = entry,
        .serial = client->servers_version,
    };
    TAILQ_INIT(&server->changes);
    condition_init(&server->changes_progressed);
    STAILQ_INIT(&server->transfer_jobs);
    for_each_thread(server, background_init);
    gpupool_error *error = set_address(server, address, host_name);
    if (error)
        server_free(server);
    else
        servers[client->server_count++] = server;
    return error;
}

/* One that is still to end is joined by a later sweep. */
static void join_if_ended(struct background *thread)
{
    if (thread->has_ended)
        background_join(thread);
}

void servers_sweep(gpupool_client *client)
{
    INVARIANT(client_is_locked(client));
    size_t kept = 0;
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        bool is_idle = server->has_left && !server->fanout_count && LIST_EMPTY(&server->leases);
        if (is_idle && !server->has_ordinal) {
            server_free(server);
            continue;
        }
        if (is_idle) {
            for_each_thread(server, background_wake);
            for_each_thread(server, join_if_ended);
            channels_hang_up(server);
        }
        client->servers[kept++] = server;
    }
    client->server_count = kept;
}

void servers_stop(gpupool_client *client)
{
    INVARIANT(client->is_closing);
    for (size_t i = 0; i < client->server_count; i++) {
        transfers_cancel_all(client->servers[i]);
        for_each_thread(client->servers[i], background_wake);
    }
}

void servers_destroy(gpupool_client *client)
{
    INVARIANT(client->is_closing && !client_is_locked(client));
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        for_each_thread(server, background_join);
        client_lock(client);
        changes_drop_all(server);
        while (!LIST_EMPTY(&server->leases))
            lease_destroy(LIST_FIRST(&server->leases));
        client_unlock(client);
        server_free(server);
    }
    free(client->servers);
}
