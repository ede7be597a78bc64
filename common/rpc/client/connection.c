#include "common/rpc/client/connection.h"

#include <ctype.h>
#include <grpc/support/log.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/rpc/abseil_log.h"
#include "common/signals.h"

#if !IS_NEWER_GRPC
static void filter_log(gpr_log_func_args *line)
{
    /* gRPC is about to abort, and this is all that will say why. */
    if (strcasestr(line->message, "assertion failed"))
        (void)fprintf(stderr, "%s:%d: %s\n", line->file, line->line, line->message);
}
#endif

void silence_grpc_log(void)
{
    if (getenv("GRPC_VERBOSITY") || getenv("GRPC_TRACE"))
        return;
#if IS_NEWER_GRPC
    silence_abseil();
#else
    gpr_set_log_function(filter_log);
#endif
}

const char *expected_server_name(const struct rpc_peer *peer)
{
    const char *given = credentials_settings(peer->credentials)->server_name;
    return given ? given : peer->host_name;
}

bool may_send_token_to(const struct rpc_peer *peer)
{
    gpupool_error *exposure = credentials_check_exposure(peer->credentials, peer->address);
    bool is_safe = exposure == NULL;
    error_free(exposure);
    return is_safe;
}

uint64_t peer_end_of_turn(const struct rpc_peer *peer, const _Atomic bool *is_given_up,
                          uint64_t deadline)
{
    bool has_turns = peer->on_silence || is_given_up;
    return has_turns ? min_u64(deadline, monotonic_ns() + SILENCE_TURN) : deadline;
}

bool peer_has_left(const struct rpc_peer *peer, const struct address *address,
                   uint64_t silent_since)
{
    uint64_t silent_for = monotonic_ns() - silent_since;
    if (peer->on_silence && silent_for >= SILENCE_TURN)
        peer->on_silence(peer->context, silent_for);
    return peer->address != address;
}

/* A socket's path as a URI, in which one byte may become three. */
#define UNIX_TARGET_BYTES ((size_t)3 * ADDRESS_BYTES)

static void format_unix_target(const struct address *address, char out[UNIX_TARGET_BYTES])
{
    char *end = stpcpy(out, "unix:");
    for (const char *at = address->path; *at; at++) {
        /* Two slashes at the start would begin a URI's authority. */
        if (at[0] == '/' && at[1] == '/')
            continue;
        bool is_plain = (isascii(*at) && isalnum((unsigned char)*at)) || strchr("/._-", *at);
        end += snprintf(end, 4, is_plain ? "%c" : "%%%02X", (unsigned char)*at);
    }
}

/* The most of a name's addresses that are tried, and room for each with its zone and port. */
enum { MOST_ADDRESSES = 32, LISTED_ADDRESS_BYTES = 96 };

/* A list of addresses must be of one family, so an IPv4 one is mapped to IPv6. gRPC dials that over
 * IPv4 even on a host without IPv6. In a URI the % before a zone is written %25. */
static void format_listed_address(const struct address *address, char out[LISTED_ADDRESS_BYTES])
{
    const char *host = address->host;
    const char *prefix = strchr(host, ':') ? "" : "::ffff:";
    int length = (int)strcspn(host, "%");
    if (host[length])
        (void)snprintf(out, LISTED_ADDRESS_BYTES, "[%s%.*s%%25%s]:%u", prefix, length, host,
                       host + length + 1, address->port);
    else
        (void)snprintf(out, LISTED_ADDRESS_BYTES, "[%s%.*s]:%u", prefix, length, host,
                       address->port);
}

/* gRPC's own resolver knows only DNS and /etc/hosts, so it is given addresses and never a name. */
static void format_ip_target(const struct address *addresses, size_t count, char *out)
{
    char *end = stpcpy(out, "ipv6:");
    for (size_t i = 0; i < min_u64(count, MOST_ADDRESSES); i++) {
        if (i > 0)
            end = stpcpy(end, ",");
        format_listed_address(&addresses[i], end);
        end += strlen(end);
    }
}

/* Starts to connect to whichever of the peer's addresses answers. */
static grpc_channel *dial(const struct client_connection *connection,
                          const struct address *addresses, size_t count)
{
    const struct rpc_peer *peer = connection->peer;
    const struct address *address = connection->address;
    /* gRPC checks the server's certificate against the authority. */
    struct address authority = {.text = "localhost"};
    if (!address_is_unix(address))
        address_set_tcp(&authority, expected_server_name(peer), address->port);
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
    char target[UNIX_TARGET_BYTES + (size_t)MOST_ADDRESSES * LISTED_ADDRESS_BYTES];
    if (address_is_unix(address))
        format_unix_target(address, target);
    else
        format_ip_target(addresses, count, target);
    sigset_t previous = signals_block_all();
    grpc_channel *channel = grpc_channel_create(target, connection->security,
                                                &(grpc_channel_args){COUNT_OF(args), args});
    /* Connecting now has gRPC start its remaining threads here. */
    grpc_channel_check_connectivity_state(channel, 1);
    signals_restore(&previous);
    return channel;
}

static grpc_channel *failing_channel(const gpupool_error *error)
{
    sigset_t previous = signals_block_all();
    grpc_channel *channel =
        grpc_lame_client_channel_create("", GRPC_STATUS_UNAVAILABLE, error->message);
    signals_restore(&previous);
    return channel;
}

grpc_channel *client_connection_await(struct client_connection *connection, uint64_t deadline)
{
    if (connection->grpc)
        return connection->grpc;
    const struct dns_result *found = dns_wait(connection->lookup, deadline);
    if (!found)
        return NULL;
    pthread_mutex_lock(&connection->dial_lock);
    if (!connection->grpc && found->error)
        connection->grpc = failing_channel(found->error);
    else if (!connection->grpc)
        connection->grpc = dial(connection, found->addresses, found->count);
    pthread_mutex_unlock(&connection->dial_lock);
    return connection->grpc;
}

/* NULL without memory. */
static grpc_channel_credentials *transport_security(const struct rpc_peer *peer,
                                                    uint64_t *out_pem_version)
{
    if (!credentials_use_tls(peer->credentials, peer->address))
        return grpc_insecure_credentials_create();
    silence_grpc_log();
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

struct client_connection *client_connection_new_with(const struct rpc_peer *peer,
                                                     grpc_channel_credentials *security)
{
    struct client_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        grpc_channel_credentials_release(security);
        return NULL;
    }
    *connection = (struct client_connection){
        .peer = peer, .address = peer->address, .security = security, .references = 1};
    pthread_mutex_init(&connection->dial_lock, NULL);
    gpupool_error *error = NULL;
    if (address_has_host_name(connection->address))
        error = dns_start(connection->address, &connection->lookup);
    else
        connection->grpc = dial(connection, connection->address, 1);
    if (!error)
        return connection;
    error_free(error);
    client_connection_unref(connection);
    return NULL;
}

struct client_connection *client_connection_new(const struct rpc_peer *peer)
{
    uint64_t pem_version = 0;
    grpc_channel_credentials *security = transport_security(peer, &pem_version);
    if (!security)
        return NULL;
    struct client_connection *connection = client_connection_new_with(peer, security);
    if (connection)
        connection->pem_version = pem_version;
    return connection;
}

grpc_completion_queue *client_connection_take_queue(struct client_connection *connection)
{
    grpc_completion_queue *spare = atomic_exchange(&connection->spare_queue, NULL);
    if (spare)
        return spare;
    return grpc_completion_queue_create_for_pluck(NULL);
}

void client_connection_give_queue(struct client_connection *connection,
                                  grpc_completion_queue *queue)
{
    grpc_completion_queue *surplus = atomic_exchange(&connection->spare_queue, queue);
    if (surplus) {
        grpc_completion_queue_shutdown(surplus);
        grpc_completion_queue_destroy(surplus);
    }
}

void client_connection_unref(struct client_connection *connection)
{
    if (!connection)
        return;
    INVARIANT(connection->references > 0);
    if (--connection->references > 0)
        return;
    client_connection_give_queue(connection, NULL);
    if (connection->grpc)
        grpc_channel_destroy(connection->grpc);
    grpc_channel_credentials_release(connection->security);
    dns_release(connection->lookup);
    pthread_mutex_destroy(&connection->dial_lock);
    free(connection);
}

bool client_connection_is_outdated(const struct client_connection *connection,
                                   const struct rpc_peer *peer)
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
