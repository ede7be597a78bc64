#include "common/rpc/connection.h"

#include <grpc/support/log.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/signals.h"

/* Newer versions of gRPC have no such hook, and no GPR_ERROR either. */
#ifdef GPR_ERROR
static void filter_log(gpr_log_func_args *line)
{
    /* gRPC is about to abort, and this is all that will say why. */
    if (strcasestr(line->message, "assertion failed"))
        (void)fprintf(stderr, "%s:%d: %s\n", line->file, line->line, line->message);
}
#endif

void connection_quieten_handshakes(void)
{
#ifdef GPR_ERROR
    if (!getenv("GRPC_VERBOSITY") && !getenv("GRPC_TRACE"))
        gpr_set_log_function(filter_log);
#endif
}

const char *connection_server_name(const struct rpc_peer *peer)
{
    const char *given = credentials_settings(peer->credentials)->server_name;
    return given ? given : peer->host_name;
}

grpc_channel *connection_dial(const struct rpc_peer *peer, grpc_channel_credentials *credentials)
{
    const struct address *address = peer->address;
    /* gRPC checks the server's certificate against the authority. */
    struct address authority = {.text = "localhost"};
    if (!address_is_unix(address))
        address_set_tcp(&authority, connection_server_name(peer), address->port);
    grpc_arg args[] = {
        SHARED_ARGS,
        INTEGER_ARG(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
        INTEGER_ARG(GRPC_ARG_ENABLE_RETRIES, 0),
        INTEGER_ARG(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        INTEGER_ARG(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1),
        {.type = GRPC_ARG_STRING,
         .key = GRPC_ARG_DEFAULT_AUTHORITY,
         .value.string = authority.text},
    };
    /* Without a scheme, a host named like one of gRPC's would be read as that. */
    char target[8 + TARGET_BYTES];
    core_format_target(address, stpcpy(target, address_is_unix(address) ? "" : "dns:///"));
    sigset_t previous = signals_block_all();
    grpc_channel *channel =
        grpc_channel_create(target, credentials, &(grpc_channel_args){COUNT_OF(args), args});
    /* Connecting now has gRPC start its remaining threads here. */
    grpc_channel_check_connectivity_state(channel, 1);
    signals_restore(&previous);
    grpc_channel_credentials_release(credentials);
    return channel;
}

/* NULL without memory. */
static grpc_channel_credentials *transport_security(const struct rpc_peer *peer,
                                                    uint64_t *out_pem_version)
{
    if (!credentials_use_tls(peer->credentials, peer->address))
        return grpc_insecure_credentials_create();
    connection_quieten_handshakes();
    struct pems pems;
    grpc_channel_credentials *credentials = NULL;
    if (credentials_copy_pems(peer->credentials, &pems)) {
        grpc_ssl_pem_key_cert_pair own = {.private_key = pems.key, .cert_chain = pems.cert};
        credentials = grpc_ssl_credentials_create(pems.ca, pems.cert ? &own : NULL, NULL, NULL);
        *out_pem_version = pems.cert ? pems.version : 0;
    }
    pems_clear(&pems);
    return credentials;
}

struct connection *connection_new(const struct rpc_peer *peer)
{
    struct connection *connection = calloc(1, sizeof *connection);
    grpc_channel_credentials *credentials =
        connection ? transport_security(peer, &connection->pem_version) : NULL;
    if (!credentials) {
        free(connection);
        return NULL;
    }
    connection->grpc = connection_dial(peer, credentials);
    connection->references = 1;
    return connection;
}

grpc_completion_queue *connection_take_queue(struct connection *connection)
{
    grpc_completion_queue *spare = atomic_exchange(&connection->spare_queue, NULL);
    return spare ? spare : grpc_completion_queue_create_for_pluck(NULL);
}

void connection_give_queue(struct connection *connection, grpc_completion_queue *queue)
{
    grpc_completion_queue *surplus = atomic_exchange(&connection->spare_queue, queue);
    if (surplus) {
        grpc_completion_queue_shutdown(surplus);
        grpc_completion_queue_destroy(surplus);
    }
}

void connection_unref(struct connection *connection)
{
    if (connection && --connection->references == 0) {
        connection_give_queue(connection, NULL);
        grpc_channel_destroy(connection->grpc);
        free(connection);
    }
}

bool connection_is_outdated(const struct connection *connection, const struct rpc_peer *peer)
{
    return connection && connection->pem_version &&
           connection->pem_version != credentials_pem_version(peer->credentials);
}

gpr_timespec grpc_time(uint64_t deadline)
{
    if (deadline == 0)
        return gpr_inf_future(GPR_CLOCK_MONOTONIC);
    int64_t left = (int64_t)subtract_floor(deadline, monotonic_ns());
    return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_nanos(left, GPR_TIMESPAN));
}
