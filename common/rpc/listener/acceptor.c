#include "common/rpc/listener/acceptor.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/accept.h"
#include "common/limits.h"
#include "common/rpc/direct/protocol.h"
#include "common/rpc/direct/tls_end.h"

enum { EVENTS_AT_ONCE = 512 };
/* How often the thread looks for handshakes that are out of time, when nothing else wakes it. */
enum { TICK_MS = 100 };
/* This paces it while the table makes connections wait, which they do until others have aged. */
enum { PAUSE_MS = 1 };
/* How many it accepts between two handshakes, which cost far more. */
enum { ACCEPTS_AT_ONCE = 64 };
enum { TLS_HANDSHAKE_BYTE = 0x16 };
/* How long a peer's kernel may take no bytes. A protocol's own keepalive cannot tell, since it
 * waits behind the write that is stuck. */
enum { UNANSWERED_MS = 10000 };

#define FAILURE_PAUSE (20 * MILLISECOND)
#define RECOVERY_TIME SECOND

/* ---- When the process lacks descriptors or memory ---- */

/* New connections wait in the listeners' queues during the pause. */
static void note_failure(struct acceptor *acceptor, int cause)
{
    const struct rpc_server_config *config = acceptor->table->config;
    acceptor->failed_at = monotonic_ns();
    acceptor->paused_until = acceptor->failed_at + FAILURE_PAUSE;
    connection_table_free_a_descriptor(acceptor->table);
    if (!atomic_exchange(&config->connections->is_failing, true))
        config->report_connection("accept_failed", strerror(cause), "");
}

static bool has_descriptors_for_a_connection(void)
{
    int spares[DESCRIPTORS_PER_CONNECTION];
    size_t count = 0;
    for (; count < COUNT_OF(spares); count++) {
        spares[count] = eventfd(0, EFD_CLOEXEC);
        if (spares[count] < 0)
            break;
    }
    for (size_t i = 0; i < count; i++)
        close(spares[i]);
    return count == COUNT_OF(spares);
}

/* It cannot wait for a connection to succeed, since none may come to a server that is not ready. */
static void check_recovery(struct acceptor *acceptor)
{
    const struct rpc_server_config *config = acceptor->table->config;
    if (!acceptor->failed_at || monotonic_ns() - acceptor->failed_at < RECOVERY_TIME ||
        !has_descriptors_for_a_connection())
        return;
    acceptor->failed_at = 0;
    config->connections->is_failing = false;
    config->report_connection("accept_recovered", "", "");
}

/* ---- The three ways in which a connection leaves the acceptor ---- */

static void set_ready(struct acceptor *acceptor, struct connection *connection, bool is_ready)
{
    if (is_ready && !connection->is_ready)
        TAILQ_INSERT_TAIL(&acceptor->ready, connection, in_ready);
    if (!is_ready && connection->is_ready)
        TAILQ_REMOVE(&acceptor->ready, connection, in_ready);
    connection->is_ready = is_ready;
}

static void stop_watching(struct acceptor *acceptor, struct connection *connection)
{
    INVARIANT(is_on_thread(connection->owner));
    set_ready(acceptor, connection, false);
    TAILQ_REMOVE(&acceptor->unserved, connection, in_unserved);
    (void)epoll_ctl(acceptor->epoll, EPOLL_CTL_DEL, connection->fd, NULL);
}

static void close_and_free(struct acceptor *acceptor, struct connection *connection)
{
    connection_table_close(acceptor->table, connection);
    connection_free(connection);
}

static void report_refusal(const struct acceptor *acceptor, const struct connection *connection,
                           const char *reason)
{
    const struct rpc_server_config *config = acceptor->table->config;
    config->connections->refused++;
    config->report_connection("connection_refused", reason, connection->peer);
}

/* For a peer that has gone. */
static void drop(struct acceptor *acceptor, struct connection *connection)
{
    stop_watching(acceptor, connection);
    close_and_free(acceptor, connection);
}

static void refuse(struct acceptor *acceptor, struct connection *connection, const char *reason)
{
    report_refusal(acceptor, connection, reason);
    drop(acceptor, connection);
}

static void serve(struct acceptor *acceptor, struct connection *connection)
{
    INVARIANT(connection->group == &acceptor->table->strangers);
    INVARIANT(connection->uses_tls == (connection->tls_session != NULL));
    stop_watching(acceptor, connection);
    int cause = acceptor->protocol.serve(acceptor->protocol.context, connection);
    if (cause == 0)
        return;
    report_refusal(acceptor, connection, strerror(cause));
    close_and_free(acceptor, connection);
    note_failure(acceptor, cause);
}

/* ---- Handshakes. After any of these calls the connection may have left the acceptor. ---- */

static void watch(struct acceptor *acceptor, struct connection *connection, int operation,
                  uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = connection};
    if (epoll_ctl(acceptor->epoll, operation, connection->fd, &event) != 0)
        refuse(acceptor, connection, strerror(errno));
}

static void finish_tls_handshake(struct acceptor *acceptor, struct connection *connection)
{
    const char *fault = tls_find_fault(connection->tls_session);
    if (fault) {
        refuse(acceptor, connection, fault);
        return;
    }
    connection->is_direct = tls_has_chosen_direct(connection->tls_session);
    connection->certificate = SSL_get1_peer_certificate(connection->tls_session);
    serve(acceptor, connection);
}

static void continue_tls_handshake(struct acceptor *acceptor, struct connection *connection)
{
    int result = SSL_accept(connection->tls_session);
    switch (SSL_get_error(connection->tls_session, result)) {
    case SSL_ERROR_NONE:
        finish_tls_handshake(acceptor, connection);
        break;
    case SSL_ERROR_WANT_READ:
        watch(acceptor, connection, EPOLL_CTL_MOD, EPOLLIN);
        break;
    case SSL_ERROR_WANT_WRITE:
        watch(acceptor, connection, EPOLL_CTL_MOD, EPOLLOUT);
        break;
    default:
        refuse(acceptor, connection, tls_take_failure());
    }
}

static void begin_tls_handshake(struct acceptor *acceptor, struct connection *connection)
{
    connection->tls_session = tls_server_new_session(acceptor->tls);
    if (connection->tls_session && SSL_set_fd(connection->tls_session, connection->fd) == 1)
        continue_tls_handshake(acceptor, connection);
    else
        refuse(acceptor, connection, tls_take_failure());
}

/* It is served whatever it sends, since gRPC answers what it does not know. */
static void serve_plain(struct acceptor *acceptor, struct connection *connection,
                        uint8_t first_byte)
{
    connection->is_direct = first_byte == DIRECT_FIRST_BYTE;
    serve(acceptor, connection);
}

static void continue_handshake(struct acceptor *acceptor, struct connection *connection)
{
    if (connection->tls_session) {
        continue_tls_handshake(acceptor, connection);
        return;
    }
    uint8_t first_byte;
    ssize_t count = recv(connection->fd, &first_byte, 1, MSG_PEEK);
    if (count < 0 && errno == EAGAIN)
        watch(acceptor, connection, EPOLL_CTL_MOD, EPOLLIN);
    else if (count <= 0)
        drop(acceptor, connection);
    else if (!connection->uses_tls)
        serve_plain(acceptor, connection, first_byte);
    else if (first_byte == TLS_HANDSHAKE_BYTE)
        begin_tls_handshake(acceptor, connection);
    else
        refuse(acceptor, connection, "it does not speak TLS");
}

static void handle_events(struct acceptor *acceptor)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(acceptor->epoll, events, EVENTS_AT_ONCE, 0);
    for (int i = 0; i < count; i++) {
        struct connection *connection = events[i].data.ptr;
        if (events[i].events & (EPOLLHUP | EPOLLERR | EPOLLRDHUP)) {
            drop(acceptor, connection);
        } else if (connection->group == &acceptor->table->pending) {
            /* Its bytes stay unread until its turn, so only a hang-up may wake the thread. */
            set_ready(acceptor, connection, true);
            watch(acceptor, connection, EPOLL_CTL_MOD, EPOLLRDHUP);
        } else {
            continue_handshake(acceptor, connection);
        }
    }
}

static void refuse_late_handshakes(struct acceptor *acceptor)
{
    for (;;) {
        struct connection *oldest = TAILQ_FIRST(&acceptor->unserved);
        if (!oldest || monotonic_ns() - oldest->accepted_at <= HANDSHAKE_LIMIT)
            return;
        refuse(acceptor, oldest, "its handshake took too long");
    }
}

/* False if it is nobody's turn. */
static bool begin_next_handshake(struct acceptor *acceptor)
{
    struct connection *next = connection_table_choose_next(acceptor->table, &acceptor->ready);
    if (!next)
        return false;
    set_ready(acceptor, next, false);
    continue_handshake(acceptor, next);
    return true;
}

/* ---- Accepting ---- */

/* False if there was none to accept, or the process lacks what it takes. */
static bool accept_one(struct acceptor *acceptor, const struct listening_socket *listener)
{
    struct accepted peer;
    int fd = accept_from(listener->fd, &peer);
    if (fd < 0) {
        if (errno != EAGAIN)
            note_failure(acceptor, errno);
        return false;
    }
    struct connection *connection = connection_new(fd, peer.address.text, peer.origin);
    if (!connection) {
        close(fd);
        note_failure(acceptor, ENOMEM);
        return false;
    }
    if (listener->is_tcp) {
        socket_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        socket_set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, UNANSWERED_MS);
    }
    connection->is_unix = !listener->is_tcp;
    connection->uses_tls = listener->is_tcp && acceptor->tls->is_on;
    connection_take(connection, &acceptor->interrupter);
    connection_table_add(acceptor->table, connection);
    TAILQ_INSERT_TAIL(&acceptor->unserved, connection, in_unserved);
    watch(acceptor, connection, EPOLL_CTL_ADD, EPOLLIN | EPOLLRDHUP);
    return true;
}

/* The listeners take turns, since there may be room for only one connection. */
static void accept_some(struct acceptor *acceptor, struct pollfd *listeners)
{
    size_t count = acceptor->listener_count;
    for (int i = 0; i < ACCEPTS_AT_ONCE && poll(listeners, count, 0) > 0; i++) {
        if (!connection_table_make_room(acceptor->table)) {
            /* After some accepts there is no pause: to close what they shed may make the room. */
            if (i == 0)
                acceptor->paused_until = monotonic_ns() + PAUSE_MS * MILLISECOND;
            return;
        }
        size_t index = acceptor->next_listener % count;
        while (!listeners[index].revents)
            index = (index + 1) % count;
        if (!accept_one(acceptor, &acceptor->listeners[index]))
            return;
        acceptor->next_listener = index + 1;
    }
}

/* ---- The thread ---- */

static int choose_wait_ms(const struct acceptor *acceptor, bool has_begun_handshake, bool is_paused)
{
    if (has_begun_handshake)
        return 0; /* It may be another's turn at once. */
    if (is_paused || !TAILQ_EMPTY(&acceptor->ready))
        return PAUSE_MS;
    return TICK_MS;
}

static void run(void *argument)
{
    enum { STOP_SIGNAL, CONNECTIONS, FIRST_LISTENER };
    struct acceptor *acceptor = argument;
    struct pollfd fds[FIRST_LISTENER + RPC_MAX_LISTENERS] = {
        [STOP_SIGNAL] = {acceptor->stop_signal, POLLIN, 0},
        [CONNECTIONS] = {acceptor->epoll, POLLIN, 0},
    };
    struct pollfd *listeners = fds + FIRST_LISTENER;
    for (size_t i = 0; i < acceptor->listener_count; i++)
        listeners[i] = (struct pollfd){acceptor->listeners[i].fd, POLLIN, 0};

    (void)interrupter_open(&acceptor->interrupter);
    bool has_begun_handshake = false;
    while (!fds[STOP_SIGNAL].revents) {
        bool is_paused = monotonic_ns() < acceptor->paused_until;
        size_t count = FIRST_LISTENER + (is_paused ? 0 : acceptor->listener_count);
        if (poll(fds, count, choose_wait_ms(acceptor, has_begun_handshake, is_paused)) < 0) {
            uv_sleep(PAUSE_MS); /* It backs off, in case the error lasts. */
            continue;
        }
        handle_events(acceptor);
        refuse_late_handshakes(acceptor);
        has_begun_handshake = begin_next_handshake(acceptor);
        check_recovery(acceptor);
        if (!is_paused)
            accept_some(acceptor, listeners);
    }
    while (!TAILQ_EMPTY(&acceptor->unserved))
        drop(acceptor, TAILQ_FIRST(&acceptor->unserved));
    INVARIANT(TAILQ_EMPTY(&acceptor->ready));
    interrupter_close(&acceptor->interrupter);
}

void acceptor_listen(struct acceptor *acceptor, int fd)
{
    INVARIANT(!acceptor->is_running && acceptor->listener_count < RPC_MAX_LISTENERS);
    int family = AF_UNIX;
    (void)getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
    acceptor->listeners[acceptor->listener_count++] =
        (struct listening_socket){.fd = fd, .is_tcp = family != AF_UNIX};
}

gpupool_error *acceptor_start(struct acceptor *acceptor, struct connection_table *table,
                              struct tls_server *tls, struct protocol protocol)
{
    INVARIANT(!acceptor->is_running);
    acceptor->table = table;
    acceptor->tls = tls;
    acceptor->protocol = protocol;
    TAILQ_INIT(&acceptor->unserved);
    TAILQ_INIT(&acceptor->ready);
    acceptor->stop_signal = eventfd(0, EFD_CLOEXEC);
    acceptor->epoll = epoll_create1(EPOLL_CLOEXEC);
    acceptor->is_running = acceptor->stop_signal >= 0 && acceptor->epoll >= 0 &&
                           uv_thread_create(&acceptor->thread, run, acceptor) == 0;
    if (acceptor->is_running)
        return NULL;
    close(acceptor->stop_signal);
    close(acceptor->epoll);
    return error_no_thread();
}

void acceptor_stop(struct acceptor *acceptor)
{
    if (!acceptor->is_running)
        return;
    (void)eventfd_write(acceptor->stop_signal, 1);
    uv_thread_join(&acceptor->thread);
    close(acceptor->stop_signal);
    close(acceptor->epoll);
    acceptor->is_running = false;
}
