#include "client/src/fleet/dns_names.h"

#include <stdlib.h>

#include "client/src/base/addresses.h"
#include "client/src/fleet/servers.h"
#include "common/dns.h"
#include "common/units.h"

#define FRESH_TIME SECOND

/* A look-up lasts until its name and every thread that waits for it have done with it. */
struct shared_lookup {
    struct dns_lookup *dns;
    size_t user_count; /* Under the lock. */
};

static void release_lookup(struct shared_lookup *lookup)
{
    SUBTRACT(lookup->user_count, 1);
    if (lookup->user_count > 0)
        return;
    dns_release(lookup->dns);
    free(lookup);
}

static gpupool_error *start_lookup(struct dns_name *name)
{
    INVARIANT(!name->lookup);
    name->asked_at = monotonic_ns();
    struct shared_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return error_no_memory();
    lookup->user_count = 1;
    gpupool_error *error = dns_start(&name->address, &lookup->dns);
    if (error)
        free(lookup);
    else
        name->lookup = lookup;
    return error;
}

static gpupool_error *set_members(gpupool_client *client, const struct dns_name *name,
                                  const struct dns_result *result)
{
    client->servers_version++;
    for (size_t i = 0; i < client->server_count; i++)
        if (client->servers[i]->dns_name == name)
            client->servers[i]->has_left = true;
    gpupool_error *error = NULL;
    for (size_t i = 0; i < result->count; i++) {
        const struct address *address = &result->addresses[i];
        struct server *server = addresses_find(client, name, address->text);
        if (server)
            server->has_left = false;
        else if (!addresses_find(client, NULL, address->text))
            error = error_first(
                error, servers_add(client, address, name, name->address.host, name->entry));
    }
    return error;
}

static void set_error(struct dns_name *name, gpupool_error *error)
{
    error_free(name->error);
    name->error = error_wrap(error, "%s", name->text);
}

static void take_result(gpupool_client *client, struct dns_name *name)
{
    INVARIANT(client_is_locked(client));
    if (!name->lookup)
        return;
    const struct dns_result *result = dns_poll(name->lookup->dns);
    if (!result)
        return;
    gpupool_error *error = NULL;
    if (result->error)
        error = error_copy(result->error);
    /* A resolver that fails says nothing about the nodes, so the name keeps those that it had. */
    if (result->is_final)
        error = error_first(error, set_members(client, name, result));
    set_error(name, error);
    release_lookup(name->lookup);
    name->lookup = NULL;
}

uint64_t dns_names_look_up(gpupool_client *client)
{
    for (size_t i = 0; i < client->dns_name_count; i++) {
        struct dns_name *name = &client->dns_names[i];
        take_result(client, name);
        if (!name->lookup && monotonic_ns() >= name->fresh_until) {
            gpupool_error *error = start_lookup(name);
            if (error)
                set_error(name, error);
        }
        name->fresh_until = 0;
    }
    return monotonic_ns();
}

static bool is_overdue(const gpupool_client *client, const struct dns_name *name)
{
    return name->lookup && monotonic_ns() >= name->asked_at + client->timeout;
}

static bool is_awaited(const gpupool_client *client, const struct dns_name *name, uint64_t asked_at)
{
    return name->lookup && name->asked_at <= asked_at && !is_overdue(client, name);
}

size_t dns_names_collect(gpupool_client *client, uint64_t asked_at)
{
    size_t count = 0;
    for (size_t i = 0; i < client->dns_name_count; i++) {
        take_result(client, &client->dns_names[i]);
        if (is_awaited(client, &client->dns_names[i], asked_at))
            count++;
    }
    return count;
}

void dns_names_wait(gpupool_client *client, uint64_t asked_at, uint64_t until)
{
    for (size_t i = 0; i < client->dns_name_count; i++) {
        const struct dns_name *name = &client->dns_names[i];
        if (!is_awaited(client, name, asked_at))
            continue;
        struct shared_lookup *lookup = name->lookup;
        uint64_t deadline = min_u64(until, name->asked_at + client->timeout);
        lookup->user_count++;
        client_unlock(client);
        (void)dns_wait(lookup->dns, deadline);
        client_lock(client);
        release_lookup(lookup);
        return;
    }
}

static void look_up_first_time(gpupool_client *client)
{
    uint64_t asked_at = dns_names_look_up(client);
    while (dns_names_collect(client, asked_at))
        dns_names_wait(client, asked_at, UINT64_MAX);
    /* A fan-out usually follows, and is spared a second wait. */
    for (size_t i = 0; i < client->dns_name_count; i++)
        client->dns_names[i].fresh_until = monotonic_ns() + FRESH_TIME;
}

gpupool_error *dns_name_error(const gpupool_client *client, const struct dns_name *name)
{
    INVARIANT(client_is_locked(client));
    if (is_overdue(client, name))
        return error_new(STATUS_DEADLINE_EXCEEDED, "%s: the name was not looked up within %s",
                         name->text, format_duration(client->timeout).text);
    if (name->error)
        return error_copy(name->error);
    return NULL;
}

static bool has_members(const gpupool_client *client, const struct dns_name *name)
{
    for (size_t i = 0; i < client->server_count; i++)
        if (client->servers[i]->dns_name == name && !client->servers[i]->has_left)
            return true;
    return false;
}

size_t dns_names_count_servers(const gpupool_client *client)
{
    INVARIANT(client_is_locked(client));
    size_t count = 0;
    for (size_t i = 0; i < client->server_count; i++)
        if (!client->servers[i]->has_left)
            count++;
    for (size_t i = 0; i < client->dns_name_count; i++)
        if (!has_members(client, &client->dns_names[i]))
            count++;
    return count;
}

size_t dns_names_look_up_and_count(gpupool_client *client)
{
    client_lock(client);
    if (client->dns_name_count && !client->dns_names[0].asked_at)
        look_up_first_time(client);
    size_t count = dns_names_count_servers(client);
    client_unlock(client);
    return count;
}

void dns_names_destroy(gpupool_client *client)
{
    for (size_t i = 0; i < client->dns_name_count; i++) {
        if (client->dns_names[i].lookup)
            release_lookup(client->dns_names[i].lookup);
        error_free(client->dns_names[i].error);
    }
    free(client->dns_names);
}
