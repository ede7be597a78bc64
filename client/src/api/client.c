/* Making and destroying a client. */
#include <stdlib.h>
#include <strings.h>

#include "client/src/api/enter.h"
#include "client/src/base/identity.h"
#include "client/src/base/labels.h"
#include "client/src/base/struct_size.h"
#include "client/src/cache/batch.h"
#include "client/src/calls/frees.h"
#include "client/src/calls/release_all.h"
#include "client/src/fleet/dns_names.h"
#include "client/src/fleet/server_list.h"
#include "client/src/fleet/servers.h"
#include "client/src/memory/mapping.h"
#include "common/rpc/direct/spin.h"
#include "common/text.h"
#include "common/units.h"

#define DEFAULT_TIMEOUT (10 * SECOND)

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

static gpupool_error *read_transport(bool *out_may_go_direct)
{
    const char *given = text_from_environment("GPUPOOL_TRANSPORT");
    char text[32];
    text_copy(text, sizeof text, given ? given : "auto");
    const char *word = text_trim(text);
    *out_may_go_direct = strcasecmp(word, "auto") == 0;
    if (!*out_may_go_direct && strcasecmp(word, "grpc") != 0)
        return error_new(STATUS_INVALID_ARGUMENT, "GPUPOOL_TRANSPORT must be auto or grpc");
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
    TRY(read_transport(&client->may_go_direct));
    TRY(spin_read_setting(&client->may_spin));
    TRY(own_labels_new(&client->labels));
    TRY(identity_read(&options, &client->credentials));
    TRY(cache_create(client));
    client_lock(client);
    gpupool_error *error = server_list_read(client, servers);
    client_unlock(client);
    return error;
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

/* The other leases' frees need no call, since those leases end. */
static void send_lasting_frees(struct server *server)
{
    const gpupool_lease *lease;
    LIST_FOREACH (lease, &server->leases, in_server)
        if (*lease->key && lease->id == server->frees.lease_id)
            break;
    if (lease)
        error_free(frees_send(server));
}

void gpupool_disconnect(gpupool_client *client)
{
    /* In a forked child the leases are still the parent's, and the threads do not exist. */
    if (!client || rpc_is_forked())
        return;
    client_lock(client);
    for (size_t i = 0; i < client->server_count; i++)
        send_lasting_frees(client->servers[i]);
    client->is_closing = true;
    servers_stop(client);
    client_unlock(client);

    cache_destroy(client);
    release_all_leases(client, client->timeout);
    servers_destroy(client);
    dns_names_destroy(client);
    mappings_release_contexts(client);
    pointers_destroy(&client->pointers);
    pthread_mutex_destroy(&client->lock);
    free(client->devices);
    credentials_free(client->credentials);
    free(client->labels);
    free(client);
}

size_t gpupool_server_count(const gpupool_client *client)
{
    if (!client)
        return 0;
    /* In a forked child, the lock may be held by a thread that does not exist. */
    if (rpc_is_forked())
        return client->server_count;
    return dns_names_look_up_and_count((gpupool_client *)client);
}
