#include "client/src/servers.h"

#include <stdlib.h>
#include <strings.h>

#include "common/text.h"
#include "common/units.h"

#define NAME_PREFIX "dns:"
#define FRESH_TIME SECOND

void server_wake_threads(struct server *server)
{
    pthread_cond_signal(&server->keeper.wake);
    pthread_cond_signal(&server->janitor.wake);
    pthread_cond_signal(&server->courier.wake);
}

/* Those that are still to end are joined by the next sweep. */
static void retire_threads(struct server *server)
{
    struct background *threads[] = {&server->keeper, &server->janitor, &server->courier};
    server_wake_threads(server);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        if (threads[i]->has_ended)
            background_join(threads[i]);
}

/* It has no threads, chores or leases. */
static void server_free(struct server *server)
{
    pthread_cond_destroy(&server->keeper.wake);
    pthread_cond_destroy(&server->janitor.wake);
    pthread_cond_destroy(&server->courier.wake);
    error_free(server->last_error);
    rpc_channel_free(server->control);
    rpc_channel_free(server->bulk);
    rpc_channel_free(server->renewal);
    free(server);
}

static gpupool_error *open_channels(struct server *server)
{
    TRY(rpc_channel_new(&server->peer, &server->control));
    TRY(rpc_channel_new(&server->peer, &server->bulk));
    return rpc_channel_new(&server->peer, &server->renewal);
}

static gpupool_error *add_server(gpupool_client *client, const struct address *address,
                                 const struct fleet_name *name, size_t entry)
{
    struct server **servers =
        reallocarray(client->servers, client->server_count + 1, sizeof(struct server *));
    if (servers)
        client->servers = servers;
    struct server *server = servers ? malloc(sizeof *server) : NULL;
    if (!server)
        return error_no_memory();
    *server = (struct server){
        .client = client,
        .address = *address,
        .peer = {&server->address, name ? name->address.host : server->address.host,
                 client->credentials},
        .name = name,
        .entry = entry,
        .serial = ++client->roster_version,
    };
    STAILQ_INIT(&server->chores);
    STAILQ_INIT(&server->parts);
    pthread_cond_init(&server->keeper.wake, NULL);
    pthread_cond_init(&server->janitor.wake, NULL);
    pthread_cond_init(&server->courier.wake, NULL);
    gpupool_error *error = open_channels(server);
    if (error)
        server_free(server);
    else
        servers[client->server_count++] = server;
    return error;
}

/* Among a name's servers, or with NULL among those that were given by address. */
static struct server *find_server(const gpupool_client *client, const struct fleet_name *name,
                                  const struct address *address)
{
    for (size_t i = 0; i < client->server_count; i++)
        if (client->servers[i]->name == name &&
            strcmp(client->servers[i]->address.text, address->text) == 0)
            return client->servers[i];
    return NULL;
}

/* ---- The list that the client was given ---- */

static gpupool_error *add_address(gpupool_client *client, const struct address *address)
{
    TRY(credentials_check_route(client->credentials, address));
    return find_server(client, NULL, address)
               ? NULL
               : add_server(client, address, NULL, client->server_count + client->name_count);
}

static gpupool_error *add_name(gpupool_client *client, const char *item)
{
    const char *rest = item + strlen(NAME_PREFIX);
    struct fleet_name name = {.entry = client->server_count + client->name_count};
    /* gRPC's own way to write it has three slashes. */
    gpupool_error *error = address_parse(strncmp(rest, "///", 3) ? rest : rest + 3, &name.address);
    bool is_valid = !error && !address_is_unix(&name.address);
    error_free(error);
    if (!is_valid)
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not an address; write dns:NAME:PORT",
                         item);
    (void)snprintf(name.text, sizeof name.text, NAME_PREFIX "%s", name.address.text);
    for (size_t i = 0; i < client->name_count; i++)
        if (strcmp(client->names[i].text, name.text) == 0)
            return NULL;
    client->names[client->name_count++] = name;
    return NULL;
}

/* "dns:7411" is a port of a host that is called dns. */
static bool is_name(const char *item)
{
    uint64_t port;
    return strncasecmp(item, NAME_PREFIX, strlen(NAME_PREFIX)) == 0 &&
           !parse_u64(item + strlen(NAME_PREFIX), &port);
}

static gpupool_error *add_entries(gpupool_client *client, char *list)
{
    size_t most_names = 1;
    for (const char *at = list; (at = strcasestr(at, NAME_PREFIX)); at++)
        most_names++;
    if (!(client->names = calloc(most_names, sizeof *client->names)))
        return error_no_memory();
    for (char *item; (item = text_next_item(&list));) {
        struct address address;
        if (is_name(item)) {
            TRY(add_name(client, item));
        } else {
            TRY(address_parse(item, &address));
            TRY(add_address(client, &address));
        }
    }
    return client->server_count + client->name_count
               ? NULL
               : error_new(STATUS_INVALID_ARGUMENT, "the list of servers is empty");
}

gpupool_error *servers_configure(gpupool_client *client, const char *list)
{
    const char *entries = list ? list : text_from_environment("GPUPOOL_SERVERS");
    if (!entries) {
        struct address address;
        TRY(address_default_server(&address));
        return add_address(client, &address);
    }
    char *copy = strdup(entries);
    gpupool_error *error = copy ? add_entries(client, copy) : error_no_memory();
    free(copy);
    return list ? error : error_wrap(error, "GPUPOOL_SERVERS");
}

void servers_destroy(gpupool_client *client)
{
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        background_join(&server->courier);
        background_join(&server->keeper);
        background_join(&server->janitor);
        janitor_drop_chores(server);
        client_lock(client);
        while (!LIST_EMPTY(&server->leases))
            lease_destroy(LIST_FIRST(&server->leases));
        client_unlock(client);
        server_free(server);
    }
    for (size_t i = 0; i < client->name_count; i++) {
        lookup_release(client->names[i].lookup);
        error_free(client->names[i].error);
    }
    free(client->servers);
    free(client->names);
}

/* ---- Names ---- */

static gpupool_error *set_members(gpupool_client *client, const struct fleet_name *name,
                                  const struct lookup_result *result)
{
    client->roster_version++;
    for (size_t i = 0; i < client->server_count; i++)
        client->servers[i]->has_left |= client->servers[i]->name == name;
    gpupool_error *error = NULL;
    for (size_t i = 0; i < result->count; i++) {
        const struct address *address = &result->addresses[i];
        struct server *server = find_server(client, name, address);
        if (server)
            server->has_left = false;
        else if (!find_server(client, NULL, address))
            error = error_first(error, add_server(client, address, name, name->entry));
    }
    return error;
}

static void set_error(struct fleet_name *name, gpupool_error *error)
{
    error_free(name->error);
    name->error = error_wrap(error, "%s", name->text);
}

/* A resolver that fails says nothing about the nodes, so the name keeps those that it had. */
static void take_result(gpupool_client *client, struct fleet_name *name)
{
    const struct lookup_result *result = name->lookup ? lookup_poll(name->lookup) : NULL;
    if (!result)
        return;
    gpupool_error *error = result->error ? error_copy(result->error) : NULL;
    set_error(name,
              error_first(error, result->is_final ? set_members(client, name, result) : NULL));
    lookup_release(name->lookup);
    name->lookup = NULL;
}

static void look_up(struct fleet_name *name)
{
    name->asked_at = monotonic_ns();
    gpupool_error *error = lookup_start(&name->address, &name->lookup);
    if (error)
        set_error(name, error);
}

uint64_t servers_look_up(gpupool_client *client)
{
    for (size_t i = 0; i < client->name_count; i++) {
        struct fleet_name *name = &client->names[i];
        take_result(client, name);
        if (!name->lookup && monotonic_ns() >= name->fresh_until)
            look_up(name);
        name->fresh_until = 0;
    }
    return monotonic_ns();
}

static bool is_overdue(const gpupool_client *client, const struct fleet_name *name)
{
    return name->lookup && monotonic_ns() >= name->asked_at + client->timeout;
}

bool servers_await_names(gpupool_client *client, uint64_t asked_at)
{
    bool is_waiting = false;
    for (size_t i = 0; i < client->name_count; i++) {
        struct fleet_name *name = &client->names[i];
        take_result(client, name);
        is_waiting |= name->lookup && name->asked_at <= asked_at && !is_overdue(client, name);
    }
    return is_waiting;
}

gpupool_error *servers_name_error(const gpupool_client *client, const struct fleet_name *name)
{
    if (is_overdue(client, name))
        return error_new(STATUS_DEADLINE_EXCEEDED, "%s: the name was not looked up within %s",
                         name->text, format_duration(client->timeout).text);
    return name->error ? error_copy(name->error) : NULL;
}

void servers_nap(void)
{
    nanosleep(&(struct timespec){0, MILLISECOND}, NULL);
}

void servers_sweep(gpupool_client *client)
{
    size_t kept = 0;
    for (size_t i = 0; i < client->server_count; i++) {
        struct server *server = client->servers[i];
        bool is_idle = server->has_left && !server->survey_count && LIST_EMPTY(&server->leases);
        if (is_idle && !server->has_ordinal) {
            server_free(server);
            continue;
        }
        if (is_idle) {
            retire_threads(server);
            rpc_channel_hang_up(server->control);
            rpc_channel_hang_up(server->bulk);
            rpc_channel_hang_up(server->renewal);
        }
        client->servers[kept++] = server;
    }
    client->server_count = kept;
}

static bool has_members(const gpupool_client *client, const struct fleet_name *name)
{
    for (size_t i = 0; i < client->server_count; i++)
        if (client->servers[i]->name == name && !client->servers[i]->has_left)
            return true;
    return false;
}

size_t servers_present(const gpupool_client *client)
{
    size_t count = 0;
    for (size_t i = 0; i < client->server_count; i++)
        count += !client->servers[i]->has_left;
    for (size_t i = 0; i < client->name_count; i++)
        count += !has_members(client, &client->names[i]);
    return count;
}

/* With the lock held. A survey usually follows, and is spared a second wait. */
static void look_up_first_time(gpupool_client *client)
{
    uint64_t asked_at = servers_look_up(client);
    while (servers_await_names(client, asked_at)) {
        client_unlock(client);
        servers_nap();
        client_lock(client);
    }
    for (size_t i = 0; i < client->name_count; i++)
        client->names[i].fresh_until = monotonic_ns() + FRESH_TIME;
}

size_t gpupool_server_count(const gpupool_client *constant)
{
    gpupool_client *client = (gpupool_client *)constant;
    if (!client)
        return 0;
    /* In a forked child, the lock may be held by a thread that does not exist. */
    if (rpc_is_forked())
        return client->server_count;
    client_lock(client);
    if (client->name_count && !client->names[0].asked_at)
        look_up_first_time(client);
    size_t count = servers_present(client);
    client_unlock(client);
    return count;
}
