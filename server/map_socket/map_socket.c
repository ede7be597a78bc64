#include "server/map_socket/map_socket.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/interrupter.h"
#include "common/service/log.h"
#include "server/base/clock.h"
#include "server/map_socket/packets.h"

enum { MAX_SOCKETS = 16, FAILURE_PAUSE_MS = 100, SILENCE_CHECK_MS = 100, EVENTS_AT_ONCE = 64 };
#define SILENCE_LIMIT (10 * SECOND)

/* A descriptor that the thread waits for. */
struct watched {
    enum { IS_LISTENER, IS_CONNECTION, IS_HANGUPS, IS_WAKE_SIGNAL } kind;
    int fd;
};

/* It is silent until its request comes, then in a device's hands, and then it may be a mapping. */
struct connection {
    struct watched socket;
    struct map_sockets *sockets;
    int refused_descriptor; /* What came with a request that was refused, or -1. */
    uint64_t accepted_at;
    struct ucred peer;
    size_t crowding; /* While it is silent: how like its peer those of the other silent ones are. */
    struct redemption redemption;
    TAILQ_ENTRY(connection) in_list;
};

TAILQ_HEAD(connections, connection);

struct map_sockets {
    struct node *node;
    struct watched listeners[MAX_SOCKETS];
    size_t listener_count;
    uv_thread_t thread;
    _Atomic bool is_stopping;
    /* These are epoll's: libuv has no SOCK_SEQPACKET, and its loop cannot be polled from another
     * thread. The first watches all but the mappings, and the second those. */
    int events;
    struct watched hangups, wake_signal;

    /* The thread's own. */
    struct connections silent; /* Oldest first. */
    size_t silent_count;
    struct interrupter interrupter;

    uv_mutex_t lock; /* Taken before a device's. */
    uv_cond_t is_idle;
    struct connections mapped, refused;
    size_t busy_count; /* Of the connections in a device's hands. */
    _Atomic size_t mapped_count;
};

static bool watch(int epoll, struct watched *watched, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watched};
    return epoll_ctl(epoll, EPOLL_CTL_ADD, watched->fd, &event) == 0;
}

static void wake_thread(struct map_sockets *sockets)
{
    (void)eventfd_write(sockets->wake_signal.fd, 1);
}

static void connection_free(struct connection *connection)
{
    redemption_end(&connection->redemption);
    close(connection->socket.fd);
    redemption_keep_charged(&connection->redemption, 0);
    free(connection);
}

/* ---- Mappings ---- */

static void end_mapping(struct map_sockets *sockets, struct connection *connection)
{
    INVARIANT(holds_mutex(&sockets->lock));
    TAILQ_REMOVE(&sockets->mapped, connection, in_list);
    epoll_ctl(sockets->hangups.fd, EPOLL_CTL_DEL, connection->socket.fd, NULL);
    connection_free(connection);
    SUBTRACT(sockets->mapped_count, 1);
}

static void end_closed_mappings(void *adapter)
{
    struct map_sockets *sockets = adapter;
    if (!sockets->mapped_count)
        return;
    uv_mutex_lock(&sockets->lock);
    for (;;) {
        struct epoll_event events[EVENTS_AT_ONCE];
        int count = epoll_wait(sockets->hangups.fd, events, EVENTS_AT_ONCE, 0);
        if (count <= 0)
            break;
        for (int i = 0; i < count; i++)
            end_mapping(sockets, CONTAINER_OF(events[i].data.ptr, struct connection, socket));
    }
    uv_mutex_unlock(&sockets->lock);
}

/* ---- Answers. They go under the lock, so a mapping is watched before its client can end it. ----
 */

/* Only the thread closes what a peer has sent, since it has the interrupter. */
static void refuse(struct map_sockets *sockets, struct connection *connection, gpupool_error *error)
{
    struct redemption *redemption = &connection->redemption;
    INVARIANT(holds_mutex(&sockets->lock));
    connection->refused_descriptor = redemption->descriptor;
    redemption->descriptor = -1;
    /* First, so that a client that has heard of the refusal finds no mapping counted. */
    redemption_end(redemption);
    map_answer_send(redemption, connection->socket.fd, error);
    TAILQ_INSERT_TAIL(&sockets->refused, connection, in_list);
    wake_thread(sockets);
}

static void begin_mapping(struct map_sockets *sockets, struct connection *connection)
{
    INVARIANT(holds_mutex(&sockets->lock));
    if (!watch(sockets->hangups.fd, &connection->socket, 0)) {
        refuse(sockets, connection, error_no_memory());
        return;
    }
    sockets->mapped_count++;
    TAILQ_INSERT_TAIL(&sockets->mapped, connection, in_list);
    bool is_told = map_answer_send(&connection->redemption, connection->socket.fd, NULL);
    redemption_keep_charged(&connection->redemption, 1);
    if (is_told)
        redemption_note_answer(&connection->redemption);
    else
        end_mapping(sockets, connection);
}

static void on_redeemed(struct redemption *redemption, gpupool_error *error)
{
    struct connection *connection = CONTAINER_OF(redemption, struct connection, redemption);
    struct map_sockets *sockets = connection->sockets;
    uv_mutex_lock(&sockets->lock);
    if (error) {
        refuse(sockets, connection, error);
    } else if (redemption->mapping) {
        begin_mapping(sockets, connection);
    } else {
        map_answer_send(redemption, connection->socket.fd, NULL);
        connection_free(connection);
    }
    SUBTRACT(sockets->busy_count, 1);
    if (sockets->busy_count == 0)
        uv_cond_broadcast(&sockets->is_idle);
    uv_mutex_unlock(&sockets->lock);
}

static void close_refused(struct map_sockets *sockets)
{
    struct connections refused = TAILQ_HEAD_INITIALIZER(refused);
    uv_mutex_lock(&sockets->lock);
    TAILQ_CONCAT(&refused, &sockets->refused, in_list);
    uv_mutex_unlock(&sockets->lock);
    struct connection *connection = TAILQ_FIRST(&refused);
    while (connection) {
        struct connection *next = TAILQ_NEXT(connection, in_list);
        interrupter_begin(&sockets->interrupter);
        if (connection->refused_descriptor >= 0)
            close(connection->refused_descriptor);
        connection_free(connection);
        interrupter_end(&sockets->interrupter);
        connection = next;
    }
}

/* ---- Connections that have yet to send their request ---- */

static size_t likeness(const struct connection *a, const struct connection *b)
{
    if (a->peer.uid != b->peer.uid)
        return 0;
    return a->peer.pid == b->peer.pid ? 2 : 1;
}

static void begin_silence(struct map_sockets *sockets, struct connection *connection)
{
    struct connection *other;
    INVARIANT(is_on_thread(sockets->thread));
    TAILQ_FOREACH (other, &sockets->silent, in_list) {
        other->crowding += likeness(connection, other);
        connection->crowding += likeness(connection, other);
    }
    TAILQ_INSERT_TAIL(&sockets->silent, connection, in_list);
    sockets->silent_count++;
}

static void end_silence(struct map_sockets *sockets, struct connection *connection)
{
    struct connection *other;
    INVARIANT(is_on_thread(sockets->thread));
    TAILQ_REMOVE(&sockets->silent, connection, in_list);
    SUBTRACT(sockets->silent_count, 1);
    TAILQ_FOREACH (other, &sockets->silent, in_list)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it loses track of TAILQ_REMOVE. */
        SUBTRACT(other->crowding, likeness(connection, other));
    epoll_ctl(sockets->events, EPOLL_CTL_DEL, connection->socket.fd, NULL);
}

static void drop_silent(struct map_sockets *sockets, struct connection *connection)
{
    end_silence(sockets, connection);
    interrupter_begin(&sockets->interrupter);
    connection_free(connection);
    interrupter_end(&sockets->interrupter);
}

static void drop_overdue(struct map_sockets *sockets, uint64_t now)
{
    struct connection *oldest = TAILQ_FIRST(&sockets->silent);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it loses track of TAILQ_REMOVE. */
    while (oldest && oldest->accepted_at + SILENCE_LIMIT <= now) {
        struct connection *next = TAILQ_NEXT(oldest, in_list);
        drop_silent(sockets, oldest);
        oldest = next;
    }
}

/* The user and the process that have the most silent connections lose their oldest. */
static void drop_excess(struct map_sockets *sockets)
{
    while (sockets->silent_count > redemption_max_unticketed()) {
        struct connection *chosen = TAILQ_FIRST(&sockets->silent), *other;
        TAILQ_FOREACH (other, &sockets->silent, in_list)
            /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it loses track of TAILQ_REMOVE. */
            if (other->crowding > chosen->crowding)
                chosen = other;
        drop_silent(sockets, chosen);
    }
}

/* Silent connections are checked on a timer, since nothing tells when prlimit lowers the number
 * that may stay. Without any, only an event brings work. */
static int wait_ms(const struct map_sockets *sockets)
{
    return sockets->silent_count ? SILENCE_CHECK_MS : -1;
}

/* ---- The thread ---- */

static void on_request(struct map_sockets *sockets, struct connection *connection)
{
    struct redemption *redemption = &connection->redemption;
    uint8_t packet[MAX_PACKET_BYTES];
    interrupter_begin(&sockets->interrupter);
    ssize_t size = packet_receive(connection->socket.fd, packet, &redemption->descriptor);
    interrupter_end(&sockets->interrupter);
    if (size < 0 && errno == EAGAIN)
        return;
    gpupool_error *error = NULL;
    if (size < 0)
        error = error_new(STATUS_INVALID_ARGUMENT, "cannot take the request: %s", strerror(errno));
    /* A packet that nobody reads could hold the peer's own end, and so keep a mapping for good. */
    if (!error && !packet_end_input(connection->socket.fd))
        error = error_new(STATUS_INVALID_ARGUMENT, "a connection carries only one request");
    end_silence(sockets, connection);

    uv_mutex_lock(&sockets->lock);
    sockets->busy_count++;
    uv_mutex_unlock(&sockets->lock);
    if (!error)
        error = map_request_read(redemption, sockets->node, packet, (size_t)size);
    if (error)
        on_redeemed(redemption, error);
    else
        redemption_start(redemption, sockets->node);
    close_refused(sockets);
}

static void accept_one(struct map_sockets *sockets, int listener)
{
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        /* It backs off, since without a descriptor to spare the listener stays readable. */
        if (errno == EMFILE || errno == ENFILE)
            uv_sleep(FAILURE_PAUSE_MS);
        return;
    }
    struct connection *connection = malloc(sizeof *connection);
    if (connection)
        *connection = (struct connection){
            .socket = {IS_CONNECTION, fd},
            .sockets = sockets,
            .accepted_at = lease_clock_now(),
            .redemption = {.connection = fd, .descriptor = -1, .done = on_redeemed}};
    if (!connection || !watch(sockets->events, &connection->socket, EPOLLIN)) {
        close(fd);
        free(connection);
        return;
    }
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &connection->peer, &(socklen_t){sizeof(struct ucred)});
    begin_silence(sockets, connection);
    /* It is not silent, and so cannot be dropped, if its request is already here. */
    on_request(sockets, connection);
}

static void on_readable(struct map_sockets *sockets, struct watched *watched)
{
    eventfd_t signal_count;
    switch (watched->kind) {
    case IS_LISTENER:
        accept_one(sockets, watched->fd);
        break;
    case IS_CONNECTION:
        on_request(sockets, CONTAINER_OF(watched, struct connection, socket));
        break;
    case IS_HANGUPS:
        end_closed_mappings(sockets);
        break;
    case IS_WAKE_SIGNAL:
        (void)eventfd_read(watched->fd, &signal_count);
        break;
    }
}

static void serve(void *argument)
{
    struct map_sockets *sockets = argument;
    if (!interrupter_open(&sockets->interrupter))
        log_warning(
            "cannot make a timer, so a peer can hold up the unix sockets; see ulimit -i: %s",
            strerror(errno));
    while (!sockets->is_stopping) {
        struct epoll_event events[EVENTS_AT_ONCE];
        int count = epoll_wait(sockets->events, events, EVENTS_AT_ONCE, wait_ms(sockets));
        for (int i = 0; i < count; i++)
            on_readable(sockets, events[i].data.ptr);
        close_refused(sockets);
        drop_excess(sockets);
        drop_overdue(sockets, lease_clock_now());
    }
    drop_overdue(sockets, UINT64_MAX);
    interrupter_close(&sockets->interrupter);
}

/* ---- Starting and stopping ---- */

static void destroy(struct map_sockets *sockets)
{
    close(sockets->events);
    close(sockets->hangups.fd);
    close(sockets->wake_signal.fd);
    uv_cond_destroy(&sockets->is_idle);
    uv_mutex_destroy(&sockets->lock);
    free(sockets);
}

static gpupool_error *start(struct node *node, const char *path, struct map_sockets **out)
{
    struct map_sockets *sockets = calloc(1, sizeof *sockets);
    if (!sockets)
        return error_no_memory();
    sockets->node = node;
    sockets->events = epoll_create1(EPOLL_CLOEXEC);
    sockets->hangups = (struct watched){IS_HANGUPS, epoll_create1(EPOLL_CLOEXEC)};
    sockets->wake_signal = (struct watched){IS_WAKE_SIGNAL, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    TAILQ_INIT(&sockets->silent);
    TAILQ_INIT(&sockets->mapped);
    TAILQ_INIT(&sockets->refused);
    uv_mutex_init(&sockets->lock);
    uv_cond_init(&sockets->is_idle);
    if (!watch(sockets->events, &sockets->hangups, EPOLLIN) ||
        !watch(sockets->events, &sockets->wake_signal, EPOLLIN) ||
        uv_thread_create(&sockets->thread, serve, sockets) != 0) {
        destroy(sockets);
        return error_no_thread();
    }
    node->mapping_hook = (struct mapping_hook){
        .socket_path = path, .end_closed = end_closed_mappings, .adapter = sockets};
    *out = sockets;
    return NULL;
}

gpupool_error *map_sockets_listen(struct map_sockets **sockets, struct node *node, int fd,
                                  const char *path)
{
    if (!*sockets)
        TRY(start(node, path, sockets));
    if ((*sockets)->listener_count == MAX_SOCKETS)
        return error_new(STATUS_INVALID_ARGUMENT, "at most %d unix sockets", MAX_SOCKETS);
    struct watched *listener = &(*sockets)->listeners[(*sockets)->listener_count];
    *listener = (struct watched){IS_LISTENER, fd};
    if (!watch((*sockets)->events, listener, EPOLLIN))
        return error_no_memory();
    (*sockets)->listener_count++;
    return NULL;
}

static gpupool_error *resume_mapping(struct map_sockets *sockets,
                                     const struct restored_mapping *restored)
{
    INVARIANT(holds_mutex(&sockets->lock));
    struct connection *connection = malloc(sizeof *connection);
    if (connection)
        *connection = (struct connection){.socket = {IS_CONNECTION, restored->connection},
                                          .sockets = sockets};
    if (!connection || !watch(sockets->hangups.fd, &connection->socket, 0)) {
        free(connection);
        return error_no_memory();
    }
    redemption_resume(&connection->redemption, restored);
    sockets->mapped_count++;
    TAILQ_INSERT_TAIL(&sockets->mapped, connection, in_list);
    /* A client that still waits hangs up on this. One that has its answer never reads it. */
    if (!restored->is_answered) {
        map_answer_send(
            &connection->redemption, restored->connection,
            error_new(STATUS_UNAVAILABLE, "the server has restarted; ask for a new ticket"));
        redemption_note_answer(&connection->redemption);
    }
    return NULL;
}

gpupool_error *map_sockets_resume(struct map_sockets **sockets, struct node *node)
{
    struct restored_mapping *list = NULL;
    size_t count = 0;
    TRY(node_list_restored_mappings(node, &list, &count));
    gpupool_error *error = count && !*sockets ? start(node, NULL, sockets) : NULL;
    for (size_t i = 0; i < count && !error; i++) {
        uv_mutex_lock(&(*sockets)->lock);
        error = resume_mapping(*sockets, &list[i]);
        uv_mutex_unlock(&(*sockets)->lock);
    }
    free(list);
    return error;
}

/* epoll forgets a socket that has been replaced, and refuses one that it has already. */
void map_sockets_rewatch(struct map_sockets *sockets)
{
    for (size_t i = 0; sockets && i < sockets->listener_count; i++)
        (void)watch(sockets->events, &sockets->listeners[i], EPOLLIN);
}

void map_sockets_close(struct map_sockets *sockets)
{
    if (!sockets)
        return;
    sockets->is_stopping = true;
    wake_thread(sockets);
    uv_thread_join(&sockets->thread);

    uv_mutex_lock(&sockets->lock);
    while (sockets->busy_count)
        uv_cond_wait(&sockets->is_idle, &sockets->lock);
    struct connection *connection = TAILQ_FIRST(&sockets->mapped);
    while (connection) {
        struct connection *next = TAILQ_NEXT(connection, in_list);
        end_mapping(sockets, connection);
        connection = next;
    }
    uv_mutex_unlock(&sockets->lock);
    INVARIANT(sockets->mapped_count == 0 && sockets->silent_count == 0);
    close_refused(sockets);
    sockets->node->mapping_hook = (struct mapping_hook){0};
    destroy(sockets);
}
