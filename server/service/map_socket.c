#include "server/service/map_socket.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/device/clock.h"
#include "server/service/redeem.h"

enum { MAX_SOCKETS = 16, MAX_SILENT = 256, TICK_MS = 100, EVENTS_AT_ONCE = 64 };
#define SILENCE_LIMIT (10 * SECOND)

/* It is silent until its request comes, then in a device's hands, and then it may be a mapping. */
struct connection {
    struct map_sockets *sockets;
    int fd;
    bool is_listener;
    int stray; /* A refused one's descriptor, or -1. */
    uint64_t accepted_at;
    struct redemption redemption;
    TAILQ_ENTRY(connection) in_list;
};

TAILQ_HEAD(connections, connection);

struct map_sockets {
    struct service *service;
    struct sockaddr_un addresses[MAX_SOCKETS];
    struct connection listeners[MAX_SOCKETS];
    _Atomic size_t listener_count;
    uv_thread_t thread;
    _Atomic bool is_stopping;
    /* libuv has no SOCK_SEQPACKET, and its loop cannot be polled from another thread. */
    int events, hangups;       /* The first also watches the second. */
    struct connections silent; /* The thread's own, oldest first. */
    size_t silent_count;

    uv_mutex_t lock; /* Taken before a device's. */
    uv_cond_t is_idle;
    struct tickets tickets;
    struct connections mapped, refused;
    size_t busy_count;
    _Atomic size_t mapped_count;
};

static void connection_free(struct connection *connection)
{
    redemption_end(&connection->redemption);
    close(connection->fd);
    free(connection);
}

static bool watch(int epoll, int fd, uint32_t events, void *subject)
{
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {subject}}) == 0;
}

/* With the lock held. */
static void end_mapping(struct map_sockets *sockets, struct connection *connection)
{
    TAILQ_REMOVE(&sockets->mapped, connection, in_list);
    epoll_ctl(sockets->hangups, EPOLL_CTL_DEL, connection->fd, NULL);
    connection_free(connection);
    sockets->mapped_count--;
}

void map_sockets_sweep(struct map_sockets *sockets)
{
    if (!sockets || !sockets->mapped_count)
        return;
    struct epoll_event events[EVENTS_AT_ONCE];
    uv_mutex_lock(&sockets->lock);
    for (int count; (count = epoll_wait(sockets->hangups, events, EVENTS_AT_ONCE, 0)) > 0;)
        while (count--)
            end_mapping(sockets, events[count].data.ptr);
    uv_mutex_unlock(&sockets->lock);
}

/* The answer goes under the lock, so a mapping is watched before its client can end it. */
static void on_redeemed(struct redemption *redemption, gpupool_error *error)
{
    struct connection *connection = CONTAINER_OF(redemption, struct connection, redemption);
    struct map_sockets *sockets = connection->sockets;
    uv_mutex_lock(&sockets->lock);
    if (!error && redemption->mapping && !watch(sockets->hangups, connection->fd, 0, connection))
        error = error_no_memory();
    bool is_watched = !error && redemption->mapping;
    sockets->mapped_count += is_watched;
    bool is_refused = error != NULL;
    if (is_refused) {
        connection->stray = redemption->descriptor;
        redemption->descriptor = -1;
    }
    bool is_told = redemption_answer(redemption, connection->fd, error);
    if (is_watched) {
        TAILQ_INSERT_TAIL(&sockets->mapped, connection, in_list);
    } else if (is_refused) {
        redemption_end(redemption);
        TAILQ_INSERT_TAIL(&sockets->refused, connection, in_list);
    } else {
        connection_free(connection);
    }
    if (is_watched && !is_told)
        end_mapping(sockets, connection);
    if (--sockets->busy_count == 0)
        uv_cond_broadcast(&sockets->is_idle);
    uv_mutex_unlock(&sockets->lock);
}

/* Closing what a peer has sent can take as long as the peer likes. So only the map socket's thread
 * does that, and without the lock, which gRPC's threads need. */
static void close_refused(struct map_sockets *sockets)
{
    struct connections refused = TAILQ_HEAD_INITIALIZER(refused);
    uv_mutex_lock(&sockets->lock);
    TAILQ_CONCAT(&refused, &sockets->refused, in_list);
    uv_mutex_unlock(&sockets->lock);
    for (struct connection *first = TAILQ_FIRST(&refused), *next; first; first = next) {
        next = TAILQ_NEXT(first, in_list);
        if (first->stray >= 0)
            close(first->stray);
        close(first->fd);
        free(first);
    }
}

static void end_silence(struct map_sockets *sockets, struct connection *connection)
{
    TAILQ_REMOVE(&sockets->silent, connection, in_list);
    sockets->silent_count--;
    epoll_ctl(sockets->events, EPOLL_CTL_DEL, connection->fd, NULL);
}

static void on_request(struct map_sockets *sockets, struct connection *connection)
{
    struct redemption *redemption = &connection->redemption;
    uint8_t packet[MAX_PACKET_BYTES];
    ssize_t size = packet_receive(connection->fd, packet, &redemption->descriptor);
    if (size < 0 && errno == EAGAIN)
        return;
    gpupool_error *error = size < 0 ? error_new(STATUS_INVALID_ARGUMENT,
                                                "cannot take the request: %s", strerror(errno))
                                    : descriptor_check_spare(connection->fd);
    /* A packet that nobody reads could hold the peer's own end, and so keep a mapping for good. */
    if (!error && !packet_end_input(connection->fd))
        error = error_new(STATUS_INVALID_ARGUMENT, "a connection carries only one request");
    end_silence(sockets, connection);

    uv_mutex_lock(&sockets->lock);
    if (!error)
        error = redemption_read(redemption, &sockets->tickets, packet, (size_t)size);
    sockets->busy_count++;
    uv_mutex_unlock(&sockets->lock);
    redemption->done = on_redeemed;
    if (error)
        on_redeemed(redemption, error);
    else
        redemption_start(redemption, sockets->service);
}

static void accept_one(struct map_sockets *sockets, int listener)
{
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        /* Without a descriptor to spare, the listener stays readable. */
        uv_sleep(errno == EMFILE || errno == ENFILE ? TICK_MS : 0);
        return;
    }
    struct connection *connection = malloc(sizeof *connection);
    if (!connection || !watch(sockets->events, fd, EPOLLIN, connection)) {
        close(fd);
        free(connection);
        return;
    }
    *connection = (struct connection){.sockets = sockets,
                                      .fd = fd,
                                      .accepted_at = lease_clock_now(),
                                      .redemption.descriptor = -1};
    TAILQ_INSERT_TAIL(&sockets->silent, connection, in_list);
    sockets->silent_count++;
}

static void drop_silent(struct map_sockets *sockets, uint64_t accepted_by)
{
    for (struct connection *oldest = TAILQ_FIRST(&sockets->silent), *next;
         /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it loses track of TAILQ_REMOVE. */
         oldest && (oldest->accepted_at <= accepted_by || sockets->silent_count > MAX_SILENT);
         oldest = next) {
        next = TAILQ_NEXT(oldest, in_list);
        end_silence(sockets, oldest);
        connection_free(oldest);
    }
}

static void serve(void *argument)
{
    struct map_sockets *sockets = argument;
    for (uint64_t expired_at = 0; !sockets->is_stopping;) {
        struct epoll_event events[EVENTS_AT_ONCE];
        for (int i = 0, count = epoll_wait(sockets->events, events, EVENTS_AT_ONCE, TICK_MS);
             i < count; i++) {
            struct connection *connection = events[i].data.ptr;
            if (!connection)
                map_sockets_sweep(sockets);
            else if (connection->is_listener)
                accept_one(sockets, connection->fd);
            else
                on_request(sockets, connection);
        }
        close_refused(sockets);
        uint64_t now = lease_clock_now();
        drop_silent(sockets, subtract_floor(now, SILENCE_LIMIT));
        if (now - expired_at >= SECOND) {
            uv_mutex_lock(&sockets->lock);
            tickets_expire(&sockets->tickets, expired_at = now);
            uv_mutex_unlock(&sockets->lock);
        }
    }
    drop_silent(sockets, UINT64_MAX);
}

static gpupool_error *start(struct service *service, struct map_sockets **out)
{
    struct map_sockets *sockets = calloc(1, sizeof *sockets);
    if (!sockets)
        return error_no_memory();
    sockets->service = service;
    sockets->events = epoll_create1(EPOLL_CLOEXEC);
    sockets->hangups = epoll_create1(EPOLL_CLOEXEC);
    TAILQ_INIT(&sockets->silent);
    TAILQ_INIT(&sockets->mapped);
    TAILQ_INIT(&sockets->refused);
    uv_mutex_init(&sockets->lock);
    uv_cond_init(&sockets->is_idle);
    if (!watch(sockets->events, sockets->hangups, EPOLLIN, NULL) ||
        uv_thread_create(&sockets->thread, serve, sockets) != 0) {
        close(sockets->events);
        close(sockets->hangups);
        free(sockets);
        return error_new(STATUS_OUT_OF_HOST_MEMORY, "cannot start the map socket's thread");
    }
    *out = sockets;
    return NULL;
}

gpupool_error *map_sockets_listen(struct map_sockets **sockets, struct service *service,
                                  const struct sockaddr_un *address, gid_t group)
{
    const char *path = address->sun_path;
    struct stat file;
    if (!*sockets)
        TRY(start(service, sockets));
    if ((*sockets)->listener_count == MAX_SOCKETS)
        return error_new(STATUS_INVALID_ARGUMENT, "at most %d unix sockets", MAX_SOCKETS);
    /* The daemon holds the lock of the gRPC socket, so a socket here is a dead daemon's. */
    if (lstat(path, &file) == 0 && (!S_ISSOCK(file.st_mode) || unlink(path) != 0))
        return error_new(STATUS_UNAVAILABLE, "%s exists, and is not a socket that can be replaced",
                         path);

    /* Nobody can connect before the listen, by when the group and the mode are right. */
    struct connection *listener = &(*sockets)->listeners[(*sockets)->listener_count];
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    *listener = (struct connection){.fd = fd, .is_listener = true};
    bool is_bound = fd >= 0 && bind(fd, (const struct sockaddr *)address, sizeof *address) == 0;
    if (is_bound)
        (*sockets)->addresses[(*sockets)->listener_count++] = *address;
    if (is_bound && chown(path, (uid_t)-1, group) == 0 && chmod(path, 0660) == 0 &&
        listen(fd, SOMAXCONN) == 0 && watch((*sockets)->events, fd, EPOLLIN, listener))
        return NULL;
    gpupool_error *error =
        error_new(STATUS_UNAVAILABLE, "cannot listen on %s: %s", path, strerror(errno));
    if (!is_bound && fd >= 0)
        close(fd);
    return error;
}

gpupool_error *map_sockets_issue(struct map_sockets *sockets, const struct ticket *wanted,
                                 uint8_t out[TICKET_BYTES], const char **out_path)
{
    if (!sockets)
        return error_new(STATUS_NOT_MAPPABLE,
                         "this server has no map socket; it needs --listen with a unix socket "
                         "whose path has at most 103 bytes");
    *out_path = sockets->addresses[0].sun_path;
    uv_mutex_lock(&sockets->lock);
    gpupool_error *error = tickets_issue(&sockets->tickets, wanted, out);
    uv_mutex_unlock(&sockets->lock);
    return error;
}

void map_sockets_close(struct map_sockets *sockets)
{
    if (!sockets)
        return;
    sockets->is_stopping = true;
    /* This wakes the thread. */
    for (size_t i = 0; i < sockets->listener_count; i++)
        shutdown(sockets->listeners[i].fd, SHUT_RDWR);
    uv_thread_join(&sockets->thread);
    for (size_t i = 0; i < sockets->listener_count; i++) {
        unlink(sockets->addresses[i].sun_path);
        close(sockets->listeners[i].fd);
    }

    uv_mutex_lock(&sockets->lock);
    while (sockets->busy_count)
        uv_cond_wait(&sockets->is_idle, &sockets->lock);
    for (struct connection *first = TAILQ_FIRST(&sockets->mapped), *next; first; first = next) {
        next = TAILQ_NEXT(first, in_list);
        end_mapping(sockets, first);
    }
    tickets_expire(&sockets->tickets, UINT64_MAX);
    uv_mutex_unlock(&sockets->lock);
    close_refused(sockets);
    close(sockets->events);
    close(sockets->hangups);
    uv_cond_destroy(&sockets->is_idle);
    uv_mutex_destroy(&sockets->lock);
    free(sockets);
}
