/* Making and destroying a client. */
#include "client/src/client.h"

#include <stdlib.h>

#include "client/src/servers.h"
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

gpupool_error *server_call(struct server *server, const struct rpc_unary *call, void *out)
{
    TRY(frees_flush(server));
    return rpc_call(server->control, call, out);
}

bool background_goes_on(struct background *background, const struct server *server)
{
    background->has_ended =
        server->client->is_closing || (server->has_left && LIST_EMPTY(&server->leases));
    return !background->has_ended;
}

void background_join(struct background *background)
{
    if (background->is_running)
        pthread_join(background->thread, NULL);
    background->is_running = background->has_ended = false;
}

gpupool_error *background_start(struct background *background, void *(*run)(void *), void *argument)
{
    if (background->has_ended)
        background_join(background);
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
    TRY(identity_read(&options, &client->credentials));
    return servers_configure(client, servers);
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

void gpupool_disconnect(gpupool_client *client)
{
    /* In a forked child the leases are still the parent's, and the threads do not exist. */
    if (!client || rpc_is_forked())
        return;
    client_lock(client);
    client->is_closing = true;
    for (size_t i = 0; i < client->server_count; i++) {
        transfers_cancel_all(client->servers[i]);
        server_wake_threads(client->servers[i]);
    }
    client_unlock(client);

    leases_end_all(client, client->timeout);
    servers_destroy(client);
    pointers_destroy(&client->pointers);
    pthread_mutex_destroy(&client->lock);
    free(client->devices);
    credentials_free(client->credentials);
    free(client->labels);
    free(client);
}
