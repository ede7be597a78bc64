#include "server/listeners.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/text.h"

static gpupool_error *system_error(const char *action, const char *subject)
{
    return error_new(STATUS_UNAVAILABLE, "cannot %s %s: %s", action, subject, strerror(errno));
}

static gpupool_error *in_use(const struct address *address)
{
    return error_new(STATUS_UNAVAILABLE, "%s is already in use; is another gpupoold running there?",
                     address->text);
}

/* ---- Unix sockets ---- */

struct lock_path {
    char text[ADDRESS_BYTES];
};

static struct lock_path lock_path_of(const struct address *address)
{
    struct lock_path path;
    (void)snprintf(path.text, sizeof path.text, "%s.lock", address->path);
    return path;
}

static gpupool_error *make_folder(const struct address *address, gid_t group)
{
    char copy[sizeof address->path];
    text_copy(copy, sizeof copy, address->path);
    const char *folder = dirname(copy);
    if (mkdir(folder, 0700) != 0)
        return errno == EEXIST ? NULL : system_error("make the folder", folder);
    if (group != NO_GROUP && (chown(folder, (uid_t)-1, group) != 0 || chmod(folder, 0750) != 0))
        return system_error("give --socket-group the folder", folder);
    return NULL;
}

/* gRPC would silently take over a live socket, so a lock file decides who has the path. */
static gpupool_error *take_lock(struct listener *listener)
{
    struct lock_path path = lock_path_of(&listener->address);
    for (;;) {
        int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (fd < 0)
            return system_error("open", path.text);
        if (flock(fd, LOCK_EX | LOCK_NB) != 0) {
            gpupool_error *error =
                errno == EWOULDBLOCK ? in_use(&listener->address) : system_error("lock", path.text);
            close(fd);
            return error;
        }
        /* A daemon that was just stopping may have removed the file that is now locked. */
        struct stat held;
        if (fstat(fd, &held) != 0 || held.st_nlink > 0) {
            listener->lock_fd = fd;
            return NULL;
        }
        close(fd);
    }
}

/* A stale socket may be replaced, but no file and no other program's live socket. */
static gpupool_error *require_vacant(const struct address *address)
{
    struct stat file;
    if (lstat(address->path, &file) != 0)
        return NULL;
    if (!S_ISSOCK(file.st_mode))
        return error_new(STATUS_UNAVAILABLE, "%s exists and is not a socket", address->path);
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    text_copy(name.sun_path, sizeof name.sun_path, address->path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return system_error("probe", address->text);
    bool is_stale =
        connect(fd, (struct sockaddr *)&name, sizeof name) != 0 && errno == ECONNREFUSED;
    close(fd);
    return is_stale ? NULL : in_use(address);
}

static gpupool_error *listen_on_unix(struct listener *listener, gid_t group,
                                     struct rpc_server *server)
{
    struct address *address = &listener->address;
    TRY(make_folder(address, group));
    TRY(take_lock(listener));
    TRY(require_vacant(address));

    /* Nobody else may connect before the group is right. */
    mode_t mask = umask(0177);
    gpupool_error *error = rpc_server_listen(server, address);
    umask(mask);
    if (!error && (chown(address->path, (uid_t)-1, group) != 0 || chmod(address->path, 0660) != 0))
        error = system_error("give --socket-group the socket", address->path);
    return error;
}

/* ---- TCP ---- */

static bool is_loopback(const struct addrinfo *info)
{
    if (info->ai_family == AF_INET) {
        const struct sockaddr_in *v4 = (const void *)info->ai_addr;
        return ntohl(v4->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    const struct sockaddr_in6 *v6 = (const void *)info->ai_addr;
    return IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr);
}

/* Binds as gRPC will, which does not say why it cannot. Returns 0 or an errno. */
static int try_to_bind(const struct addrinfo *info)
{
    int fd = socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    int on = 1;
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    int result = bind(fd, info->ai_addr, info->ai_addrlen) == 0 ? 0 : errno;
    close(fd);
    return result;
}

static struct listener *add_listener(struct listeners *listeners, const struct address *address)
{
    listeners->items[listeners->count] = (struct listener){*address, -1};
    return &listeners->items[listeners->count++];
}

static bool has_listener(const struct listeners *listeners, size_t first,
                         const struct address *address)
{
    for (size_t i = first; i < listeners->count; i++)
        if (strcmp(listeners->items[i].address.host, address->host) == 0)
            return true;
    return false;
}

/* Each of a name's addresses is bound by itself: gRPC would call it a success if any one was. */
static gpupool_error *listen_on_all(struct listeners *listeners, const struct address *address,
                                    const struct addrinfo *all, struct rpc_server *server)
{
    size_t first = listeners->count;
    int failure = 0;
    for (const struct addrinfo *info = all; info && listeners->count < first + 4;
         info = info->ai_next) {
        char host[NI_MAXHOST] = "";
        struct address literal;
        getnameinfo(info->ai_addr, info->ai_addrlen, host, sizeof host, NULL, 0, NI_NUMERICHOST);
        address_set_tcp(&literal, host, address->port);
        if (has_listener(listeners, first, &literal))
            continue;
        if ((failure = try_to_bind(info)) == EADDRINUSE)
            return in_use(address);
        /* Such as localhost's ::1, on a machine without IPv6. */
        if (failure == 0)
            TRY(rpc_server_listen(server, &add_listener(listeners, &literal)->address));
    }
    errno = failure;
    return listeners->count > first ? NULL : system_error("listen on", address->text);
}

/* The addresses for freeaddrinfo, if the config is safe enough for all of them. */
static gpupool_error *resolve_safely(const struct config *config, const struct address *address,
                                     struct addrinfo **out)
{
    bool has_tls = config->options.tls_cert[0], has_tenants = config->roster->tenant_count;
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
                     "%s is beyond loopback, so it needs %s%s%s. gpupool init writes a config with "
                     "both; --insecure does without, which lets strangers at the memory",
                     address->text, has_tls ? "" : "TLS (--tls-cert, --tls-key)",
                     has_tls || has_tenants ? "" : " and ",
                     has_tenants ? "" : "tenants (--config)");
}

static gpupool_error *listen_on_tcp(struct listeners *listeners, const struct config *config,
                                    const struct address *address, struct rpc_server *server)
{
    struct addrinfo *all;
    TRY(resolve_safely(config, address, &all));
    gpupool_error *error = listen_on_all(listeners, address, all, server);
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

gpupool_error *listeners_open(struct listeners *listeners, const struct config *config,
                              struct rpc_server *server)
{
    const struct options *options = &config->options;
    listeners->count = 0;
    for (size_t i = 0; i < options->listen_count; i++) {
        const struct address *address = &options->listen[i];
        TRY(address_is_unix(address)
                ? listen_on_unix(add_listener(listeners, address), options->socket_group, server)
                : listen_on_tcp(listeners, config, address, server));
    }
    return NULL;
}

void listeners_close(struct listeners *listeners)
{
    for (size_t i = 0; i < listeners->count; i++) {
        if (listeners->items[i].lock_fd < 0)
            continue;
        unlink(lock_path_of(&listeners->items[i].address).text);
        close(listeners->items[i].lock_fd);
    }
    listeners->count = 0;
}
