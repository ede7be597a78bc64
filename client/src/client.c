/* Making and destroying a client. */
#include "client/src/client.h"

#include <stdlib.h>

#include "common/random.h"
#include "common/signals.h"
#include "common/text.h"
#include "common/units.h"

#define DEFAULT_TIMEOUT (10 * SECOND)

struct request_id request_id_new(void)
{
    struct request_id id;
    (void)snprintf(id.text, sizeof id.text, "%016" PRIx64 "%016" PRIx64, random_u64(),
                   random_u64());
    return id;
}

gpupool_error *background_start(struct background *background, void *(*run)(void *), void *argument)
{
    if (background->is_running) {
        pthread_cond_signal(&background->wake);
        return NULL;
    }
    sigset_t previous = signals_block_all();
    background->is_running = pthread_create(&background->thread, NULL, run, argument) == 0;
    signals_restore(&previous);
    return background->is_running ? NULL
                                  : error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot start a thread");
}

void background_wait(struct background *background, gpupool_client *client, uint64_t until)
{
    struct timespec time = {(time_t)(until / SECOND), (long)(until % SECOND)};
    pthread_cond_clockwait(&background->wake, &client->lock, CLOCK_MONOTONIC, &time);
}

static void background_join(struct background *background)
{
    if (background->is_running)
        pthread_join(background->thread, NULL);
    pthread_cond_destroy(&background->wake);
}

static gpupool_error *add_server(gpupool_client *client, const struct address *address)
{
    for (size_t i = 0; i < client->server_count; i++)
        if (strcmp(client->servers[i].address.text, address->text) == 0)
            return NULL;
    struct server *server = &client->servers[client->server_count++];
    server->client = client;
    server->address = *address;
    STAILQ_INIT(&server->chores);
    pthread_cond_init(&server->keeper.wake, NULL);
    pthread_cond_init(&server->janitor.wake, NULL);
    TRY(rpc_channel_new(address, &server->control));
    TRY(rpc_channel_new(address, &server->bulk));
    return rpc_channel_new(address, &server->renewal);
}

static gpupool_error *add_listed_servers(gpupool_client *client, char *list)
{
    struct address address;
    for (char *item; (item = text_next_item(&list));) {
        TRY(address_parse(item, &address));
        TRY(add_server(client, &address));
    }
    return client->server_count
               ? NULL
               : error_new(STATUS_INVALID_ARGUMENT, "the list of servers is empty");
}

static gpupool_error *add_servers(gpupool_client *client, const char *given)
{
    const char *list = given ? given : text_from_environment("GPUPOOL_SERVERS");
    size_t most = 1;
    for (const char *at = list; at && *at; at++)
        most += *at == ',';
    if (!(client->servers = calloc(most, sizeof *client->servers)))
        return error_no_memory();
    if (!list) {
        struct address address;
        TRY(address_default_server(&address));
        return add_server(client, &address);
    }
    char *copy = strdup(list);
    gpupool_error *error = copy ? add_listed_servers(client, copy) : error_no_memory();
    free(copy);
    return given ? error : error_wrap(error, "GPUPOOL_SERVERS");
}

static gpupool_error *read_duration(const char *variable, uint64_t least, uint64_t most,
                                    uint64_t *out)
{
    const char *text = text_from_environment(variable);
    if (!text)
        return NULL;
    TRY(error_wrap(parse_duration(text, out), "%s", variable));
    if (*out < least || *out > most)
        return error_new(STATUS_INVALID_ARGUMENT, "%s must be from %s to %s", variable,
                         format_duration(least).text, format_duration(most).text);
    return NULL;
}

static gpupool_error *configure(gpupool_client *client, const char *servers,
                                const gpupool_options *given)
{
    gpupool_options options;
    TRY(read_options(given, &options, sizeof options));
    client->timeout = DEFAULT_TIMEOUT;
    client->ttl = DEFAULT_TTL;
    if (options.timeout_ms)
        client->timeout = min_u64(options.timeout_ms, MAX_TIMEOUT / MILLISECOND) * MILLISECOND;
    else
        TRY(read_duration("GPUPOOL_TIMEOUT", MILLISECOND, MAX_TIMEOUT, &client->timeout));
    TRY(read_duration("GPUPOOL_TTL", MIN_TTL, MAX_TTL, &client->ttl));
    TRY(own_labels_new(&client->labels));
    return add_servers(client, servers);
}

gpupool_error *gpupool_connect(const char *servers, const gpupool_options *options,
                               gpupool_client **out)
{
    ENTER(out, true);
    gpupool_client *client = calloc(1, sizeof *client);
    if (!client)
        return error_no_memory();
    pthread_mutex_init(&client->lock, NULL);
    gpupool_error *error = configure(client, servers, options);
    if (error)
        gpupool_disconnect(client);
    else
        *out = client;
    return error;
}

size_t gpupool_server_count(const gpupool_client *client)
{
    return client ? client->server_count : 0;
}

static void destroy_server(struct server *server)
{
    background_join(&server->keeper);
    background_join(&server->janitor);
    janitor_drop_chores(server);
    client_lock(server->client);
    while (!LIST_EMPTY(&server->leases))
        lease_destroy(LIST_FIRST(&server->leases));
    client_unlock(server->client);
    error_free(server->last_error);
    rpc_channel_free(server->control);
    rpc_channel_free(server->bulk);
    rpc_channel_free(server->renewal);
}

void gpupool_disconnect(gpupool_client *client)
{
    /* In a forked child the leases are still the parent's, and the threads do not exist. */
    if (!client || rpc_is_forked())
        return;
    client_lock(client);
    client->is_closing = true;
    for (size_t i = 0; i < client->server_count; i++) {
        pthread_cond_signal(&client->servers[i].keeper.wake);
        pthread_cond_signal(&client->servers[i].janitor.wake);
    }
    client_unlock(client);

    leases_end_all(client, client->timeout);
    for (size_t i = 0; i < client->server_count; i++)
        destroy_server(&client->servers[i]);
    pointers_destroy(&client->pointers);
    pthread_mutex_destroy(&client->lock);
    free(client->devices);
    free(client->servers);
    free(client->labels);
    free(client);
}
