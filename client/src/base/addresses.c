#include "client/src/base/addresses.h"

#include <stdlib.h>
#include <string.h>

struct kept_address {
    struct address address;
    SLIST_ENTRY(kept_address) in_server;
};

const struct address *addresses_keep(struct server *server, const struct address *address)
{
    INVARIANT(client_is_locked(server->client));
    struct kept_address *kept;
    SLIST_FOREACH (kept, &server->addresses, in_server)
        if (strcmp(kept->address.text, address->text) == 0)
            return &kept->address;
    kept = malloc(sizeof *kept);
    if (!kept)
        return NULL;
    kept->address = *address;
    SLIST_INSERT_HEAD(&server->addresses, kept, in_server);
    return &kept->address;
}

void addresses_destroy(struct server *server)
{
    while (!SLIST_EMPTY(&server->addresses)) {
        struct kept_address *kept = SLIST_FIRST(&server->addresses);
        SLIST_REMOVE_HEAD(&server->addresses, in_server);
        free(kept);
    }
}

struct server *addresses_find(const gpupool_client *client, const struct dns_name *name,
                              const char *address)
{
    INVARIANT(client_is_locked(client));
    for (size_t i = 0; i < client->server_count; i++)
        if (client->servers[i]->dns_name == name &&
            strcmp(client->servers[i]->address->text, address) == 0)
            return client->servers[i];
    return NULL;
}
