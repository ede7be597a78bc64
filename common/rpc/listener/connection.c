#include "common/rpc/listener/connection.h"

#include <errno.h>
#include <openssl/err.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/text.h"

struct connection *connection_new(int fd, const char *peer, unsigned origin)
{
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    *connection = (struct connection){
        .fd = fd, .origin = origin % ORIGIN_COUNT, .accepted_at = monotonic_ns()};
    text_copy(connection->peer, sizeof connection->peer, peer);
    return connection;
}

void connection_take(struct connection *connection, const struct interrupter *interrupter)
{
    connection->owner = pthread_self();
    connection->interrupter = interrupter;
}

void connection_close_socket(struct connection *connection)
{
    INVARIANT(is_on_thread(connection->owner));
    /* The table hangs up on the connections that it lists, by their descriptors. */
    INVARIANT(!connection->is_listed);
    SSL_free(connection->tls_session);
    connection->tls_session = NULL;
    interrupter_begin(connection->interrupter);
    close(connection->fd);
    interrupter_end(connection->interrupter);
    connection->fd = -1;
}

void connection_free(struct connection *connection)
{
    INVARIANT(connection->fd < 0 && connection->call_count == 0);
    X509_free(connection->certificate);
    free(connection);
}

/* ---- Plain sockets ---- */

static bool would_block(void)
{
    return errno == EAGAIN || errno == EINTR;
}

bool socket_receive(int fd, struct byte_cursor *room)
{
    ssize_t count = recv(fd, room->bytes, room->size, 0);
    if (count < 0) {
        room->size = 0;
        return would_block();
    }
    room->size = (size_t)count;
    return count > 0;
}

bool socket_send(int fd, struct byte_cursor *bytes)
{
    while (bytes->size) {
        ssize_t count = send(fd, bytes->bytes, bytes->size, MSG_NOSIGNAL);
        if (count < 0)
            return would_block();
        cursor_advance(bytes, (size_t)count);
    }
    return true;
}

/* ---- TLS ---- */

static bool tls_would_block(const SSL *session)
{
    int error = SSL_get_error(session, 0);
    ERR_clear_error();
    return error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
}

static bool tls_receive(struct connection *connection, struct byte_cursor *room)
{
    SSL *session = connection->tls_session;
    size_t total = 0, count;
    while (total < room->size &&
           SSL_read_ex(session, room->bytes + total, room->size - total, &count))
        total += count;
    bool is_full = total == room->size;
    bool is_open = is_full || tls_would_block(session);
    /* If the end came after some bytes, the caller gets those now and the end with its next call.
     */
    connection->may_have_more = is_full || !is_open;
    room->size = total;
    return is_open || total > 0;
}

static bool tls_send(SSL *session, struct byte_cursor *bytes)
{
    while (bytes->size) {
        size_t count;
        if (!SSL_write_ex(session, bytes->bytes, bytes->size, &count))
            return tls_would_block(session);
        cursor_advance(bytes, count);
    }
    return true;
}

/* ---- Either ---- */

bool connection_receive(struct connection *connection, struct byte_cursor *room)
{
    INVARIANT(is_on_thread(connection->owner));
    if (connection->uses_tls)
        return tls_receive(connection, room);
    if (!connection->is_unix)
        return socket_receive(connection->fd, room);

    /* Over a unix socket descriptors can come too, which the kernel closes as it gives the bytes.
     */
    interrupter_begin(connection->interrupter);
    bool is_open = socket_receive(connection->fd, room);
    interrupter_end(connection->interrupter);
    return is_open;
}

bool connection_send(struct connection *connection, struct byte_cursor *bytes)
{
    INVARIANT(is_on_thread(connection->owner));
    if (connection->uses_tls)
        return tls_send(connection->tls_session, bytes);
    return socket_send(connection->fd, bytes);
}
