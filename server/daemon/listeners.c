#include "server/daemon/listeners.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

#include "common/packet.h"
#include "common/service/log.h"
#include "common/service/socket_files.h"

static bool is_loopback(const struct addrinfo *info)
{
    if (info->ai_family == AF_INET) {
        const struct sockaddr_in *v4 = (const void *)info->ai_addr;
        return ntohl(v4->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    const struct sockaddr_in6 *v6 = (const void *)info->ai_addr;
    return IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr);
}

static bool is_wildcard(const struct address *address)
{
    return strcmp(address->host, "0.0.0.0") == 0 || strcmp(address->host, "::") == 0;
}

/* Gives -1 and errno, or else the socket and the port that it has. */
static int open_socket(const void *name, socklen_t size, uint16_t *out_port)
{
    int family = ((const struct sockaddr *)name)->sa_family;
    int fd = socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (family == AF_INET6)
        (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    /* Both families have the port in the same place. */
    struct sockaddr_in6 bound = {0};
    if (bind(fd, name, size) != 0 || listen(fd, LISTEN_BACKLOG) != 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) != 0) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    *out_port = ntohs(bound.sin6_port);
    return fd;
}

/* Either family's wildcard serves both, on a machine that has both. */
static int open_wildcard(uint16_t *port)
{
    struct sockaddr_in6 any6 = {.sin6_family = AF_INET6, .sin6_port = htons(*port)};
    struct sockaddr_in any4 = {.sin_family = AF_INET, .sin_port = htons(*port)};
    int fd = open_socket(&any6, sizeof any6, port);
    if (fd < 0 && errno != EADDRINUSE)
        fd = open_socket(&any4, sizeof any4, port);
    return fd;
}

static int open_literal(struct address *literal, const struct addrinfo *info)
{
    uint16_t port = literal->port;
    int fd;
    if (is_wildcard(literal))
        fd = open_wildcard(&port);
    else
        fd = open_socket(info->ai_addr, info->ai_addrlen, &port);
    if (fd >= 0)
        address_set_tcp(literal, literal->host, port);
    return fd;
}

static bool has_listener(const struct listeners *listeners, size_t first,
                         const struct address *address)
{
    for (size_t i = first; i < listeners->count; i++)
        if (strcmp(listeners->items[i].address.host, address->host) == 0)
            return true;
    return false;
}

static gpupool_error *listen_on_all(struct listeners *listeners, const struct address *address,
                                    const struct addrinfo *all)
{
    size_t first = listeners->count;
    int failure = 0;
    for (const struct addrinfo *info = all;
         info && listeners->count < first + MAX_ADDRESSES_OF_NAME; info = info->ai_next) {
        char host[NI_MAXHOST] = "";
        struct address literal;
        getnameinfo(info->ai_addr, info->ai_addrlen, host, sizeof host, NULL, 0, NI_NUMERICHOST);
        address_set_tcp(&literal, host, address->port);
        if (has_listener(listeners, first, &literal))
            continue;
        int fd = open_literal(&literal, info);
        if (fd < 0 && errno == EADDRINUSE)
            return address_in_use(address->text);
        if (fd < 0) {
            /* Such as localhost's ::1, on a machine without IPv6. */
            failure = errno;
            continue;
        }
        INVARIANT(listeners->count < COUNT_OF(listeners->items));
        listeners->items[listeners->count++] =
            (struct listener){.address = literal, .fd = fd, .is_loopback = is_loopback(info)};
    }
    if (listeners->count > first)
        return NULL;
    return error_new(STATUS_UNAVAILABLE, "cannot listen on %s: %s", address->text,
                     strerror(failure));
}

static const char *missing_protection(bool has_tls, bool has_tenants)
{
    if (has_tls)
        return "tenants (--config)";
    if (has_tenants)
        return "TLS (--tls-cert, --tls-key)";
    return "TLS (--tls-cert, --tls-key) and tenants (--config)";
}

/* The addresses for freeaddrinfo, if the config is safe enough for all of them. */
static gpupool_error *resolve_safely(const struct config *config, const struct address *address,
                                     struct addrinfo **out)
{
    bool has_tls = config->options.tls_cert[0], has_tenants = config->tenant_config->tenant_count;
    TRY(address_resolve(address, out));
    if (config->options.insecure || (has_tls && has_tenants))
        return NULL;
    const struct addrinfo *info = *out;
    while (info && is_loopback(info))
        info = info->ai_next;
    if (!info)
        return NULL;
    freeaddrinfo(*out);
    return error_new(STATUS_INVALID_ARGUMENT,
                     "%s is beyond loopback, so it needs %s. gpupool init writes a config with "
                     "both; --insecure does without, which lets strangers at the memory",
                     address->text, missing_protection(has_tls, has_tenants));
}

static gpupool_error *listen_on_tcp(struct listeners *listeners, const struct config *config,
                                    const struct address *address)
{
    struct addrinfo *all;
    TRY(resolve_safely(config, address, &all));
    gpupool_error *error = listen_on_all(listeners, address, all);
    freeaddrinfo(all);
    return error;
}

gpupool_error *listeners_check(const struct config *config)
{
    for (size_t i = 0; i < config->options.listen_count; i++) {
        struct addrinfo *all;
        if (address_is_unix(&config->options.listen[i]))
            continue;
        TRY(resolve_safely(config, &config->options.listen[i], &all));
        freeaddrinfo(all);
    }
    return NULL;
}

static bool has_map_socket(const struct listener *listener)
{
    return listener->map_file.name.sun_path[0] != '\0';
}

static gpupool_error *make_files(struct listener *listener)
{
    TRY(socket_place_take(&listener->place));
    TRY(socket_file_make(&listener->file, &listener->place));
    listener->fd = listener->file.fd;
    if (!has_map_socket(listener))
        return NULL;
    return socket_file_make(&listener->map_file, &listener->place);
}

static bool has_all_files(const struct listener *listener)
{
    return socket_file_is_there(&listener->file) && socket_place_is_held(&listener->place) &&
           (!has_map_socket(listener) || socket_file_is_there(&listener->map_file));
}

static gpupool_error *listen_on_unix(struct listeners *listeners, const struct address *address,
                                     gid_t group)
{
    const mode_t mode = S_IRUSR | S_IWUSR | S_IRGRP | S_IWGRP;
    struct sockaddr_un map_name;
    const char *map_path = packet_address(address->path, &map_name) ? map_name.sun_path : "";
    struct listener *listener = &listeners->items[listeners->count++];
    *listener = (struct listener){.address = *address,
                                  .fd = -1,
                                  .place = socket_place_of(address, group),
                                  .file = socket_file_of(address->path, SOCK_STREAM, mode),
                                  .map_file = socket_file_of(map_path, SOCK_SEQPACKET, mode)};
    return make_files(listener);
}

gpupool_error *listeners_open(struct listeners *listeners, const struct config *config)
{
    const struct options *options = &config->options;
    for (size_t i = 0; i < options->listen_count; i++) {
        const struct address *address = &options->listen[i];
        if (address_is_unix(address))
            TRY(listen_on_unix(listeners, address, options->socket_group));
        else
            TRY(listen_on_tcp(listeners, config, address));
    }
    return NULL;
}

gpupool_error *listeners_open_metrics(struct listeners *listeners, const struct address *address)
{
    struct addrinfo *all;
    TRY(address_resolve(address, &all));
    gpupool_error *error = listen_on_all(listeners, address, all);
    freeaddrinfo(all);
    return error_wrap(error, "cannot serve metrics on %s", address->text);
}

static void repair(struct listener *listener)
{
    gpupool_error *error = make_files(listener);
    if (!error)
        log_warning("a file of %s was deleted or replaced, and has been made again",
                    listener->address.text);
    else if (!listener->is_lost)
        log_error("a file of %s is gone, and the daemon is not ready until it is back: %s",
                  listener->address.text, error->message);
    listener->is_lost = error != NULL;
    error_free(error);
}

bool listeners_repair(struct listeners *listeners)
{
    bool is_whole = true;
    for (size_t i = 0; i < listeners->count; i++) {
        struct listener *listener = &listeners->items[i];
        if (address_is_unix(&listener->address) && (listener->is_lost || !has_all_files(listener)))
            repair(listener);
        if (listener->is_lost)
            is_whole = false;
    }
    return is_whole;
}

void listeners_stop(struct listeners *listeners)
{
    for (size_t i = 0; i < listeners->count; i++) {
        struct listener *listener = &listeners->items[i];
        if (listener->fd < 0)
            continue;
        if (address_is_unix(&listener->address))
            socket_file_close(&listener->file);
        else
            close(listener->fd);
        listener->fd = -1;
    }
}

void listeners_close(struct listeners *listeners)
{
    listeners_stop(listeners);
    while (listeners->count) {
        struct listener *listener = &listeners->items[--listeners->count];
        if (!address_is_unix(&listener->address))
            continue;
        socket_file_close(&listener->map_file);
        socket_place_leave(&listener->place);
    }
}
