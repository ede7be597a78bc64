#include "client/src/calls/transport/direct/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "common/units.h"

/* The longest that a receive sleeps by itself. */
#define NAP (100 * MILLISECOND)
/* How often a sender with a full socket looks for signs of progress, within its patience. */
enum { LOOKS_FOR_PROGRESS = 8 };

struct direct_connection *direct_connection_new(int fd, const struct rpc_peer *peer,
                                                const struct address *address)
{
    struct direct_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        close(fd);
        return NULL;
    }
    memset(connection, 0, offsetof(struct direct_connection, link));
    connection->peer = peer;
    connection->address = address;
    link_open(&connection->link, fd);
    return connection;
}

bool direct_allow_naps(struct direct_connection *connection)
{
    int fd = connection->link.socket.fd;
    struct timeval nap = {.tv_usec = NAP / MICROSECOND};
    return setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &nap, sizeof nap) == 0 &&
           fcntl(fd, F_SETFL, 0) == 0;
}

void direct_connection_free(struct direct_connection *connection)
{
    if (!connection)
        return;
    struct link *link = &connection->link;
    /* A forked child may have a copy of the descriptor. */
    shutdown(link->socket.fd, SHUT_RDWR);
    close(link->socket.fd);
    SSL_free(link->tls.session);
    link_close(link);
    if (connection->token)
        explicit_bzero(connection->token, strlen(connection->token));
    free(connection->token);
    free(connection);
}

gpupool_error *direct_explain_failure(const struct direct_connection *connection)
{
    if (connection->was_given_up)
        return error_new(STATUS_CANCELLED, CALL_GIVEN_UP);
    if (connection->is_left_behind)
        return error_new(STATUS_UNAVAILABLE, PEER_HAS_LEFT);
    if (connection->has_timed_out)
        return error_new(STATUS_DEADLINE_EXCEEDED, "the server did not answer within %s",
                         format_duration(connection->patience).text);
    int failure = connection->link.socket.failure;
    if (failure == EFAULT)
        return error_new(STATUS_INVALID_ARGUMENT, "the host memory of the copy is not accessible");
    return error_new(STATUS_UNAVAILABLE, "cannot reach the server (%s); is gpupoold running?",
                     failure ? strerror(failure) : "the connection was closed");
}

/* ---- Waiting ---- */

static uint64_t deadline_of_wait(const struct direct_connection *connection)
{
    return connection->deadline ? connection->deadline : monotonic_ns() + connection->patience;
}

static bool poll_until(struct direct_connection *connection, short events, uint64_t deadline)
{
    struct pollfd socket = {.fd = connection->link.socket.fd, .events = events};
    uint64_t began_at = monotonic_ns();
    const _Atomic bool *is_given_up = connection->is_given_up;
    while (!connection->is_left_behind && !connection->was_given_up) {
        uint64_t until = peer_end_of_turn(connection->peer, is_given_up, deadline);
        uint64_t left = subtract_floor(until, monotonic_ns());
        struct timespec time = {(time_t)(left / SECOND), (long)(left % SECOND)};
        if (ppoll(&socket, 1, &time, NULL) > 0)
            return true;
        connection->was_given_up = is_given_up && *is_given_up;
        if (monotonic_ns() >= deadline)
            break;
        connection->is_left_behind = peer_has_left(connection->peer, connection->address, began_at);
    }
    return false;
}

static bool await_socket_until(struct direct_connection *connection, short events,
                               uint64_t deadline)
{
    connection->has_timed_out = !poll_until(connection, events, deadline);
    return !connection->has_timed_out;
}

/* A socket has room again only once much of it has drained. Until then, whatever the server sends
 * counts as progress. */
static bool await_room(struct direct_connection *connection)
{
    if (connection->deadline)
        return await_socket_until(connection, POLLOUT, connection->deadline);
    int unread_bytes = 0;
    for (int looks_left = LOOKS_FOR_PROGRESS; looks_left > 0;) {
        if (poll_until(connection, POLLOUT,
                       monotonic_ns() + connection->patience / LOOKS_FOR_PROGRESS))
            return true;
        int before = unread_bytes;
        (void)ioctl(connection->link.socket.fd, FIONREAD, &unread_bytes);
        looks_left = unread_bytes > before ? LOOKS_FOR_PROGRESS : looks_left - 1;
    }
    connection->has_timed_out = true;
    return false;
}

bool direct_await_socket(struct direct_connection *connection, short events)
{
    return await_socket_until(connection, events, deadline_of_wait(connection));
}

/* One attempt to move bytes, which is repeated until some have moved. */
struct attempt {
    struct link *link;
    struct iovec *parts;
    size_t count;
    bool is_sending, is_last;
    size_t moved_bytes;
};

/* It does not look at a socket that was empty at the last look. */
static bool move_at_hand(struct attempt *attempt)
{
    struct link *link = attempt->link;
    if (attempt->is_sending)
        attempt->moved_bytes =
            link_send_parts(link, attempt->parts, attempt->count, attempt->is_last);
    else
        attempt->moved_bytes = link_receive_parts(link, attempt->parts, attempt->count);
    return attempt->moved_bytes > 0 || link_has_ended(link);
}

static bool try_to_move(void *state)
{
    struct attempt *attempt = state;
    if (!attempt->is_sending && !link_has_ring(attempt->link))
        link_note_input(attempt->link);
    return move_at_hand(attempt);
}

/* One system call, where a poll and a receive would be two. */
static bool nap_in_receive(struct attempt *attempt)
{
    struct socket_end *socket = &attempt->link->socket;
    socket->may_sleep_once = true;
    bool has_moved = try_to_move(attempt);
    socket->may_sleep_once = false;
    return has_moved;
}

static void sleep_beside_ring(struct direct_connection *connection, struct attempt *attempt)
{
    struct link *link = &connection->link;
    uint64_t deadline = deadline_of_wait(connection);
    ring_flush(&link->ring);
    for (;;) {
        ring_set_asleep(&link->ring, true);
        if (try_to_move(attempt) || !await_socket_until(connection, POLLIN, deadline))
            break;
        link_note_input(link);
    }
    ring_set_asleep(&link->ring, false);
}

static void sleep_on_socket(struct direct_connection *connection, struct attempt *attempt)
{
    uint64_t deadline = deadline_of_wait(connection);
    bool may_nap = !attempt->is_sending && monotonic_ns() + 2 * NAP < deadline;
    bool has_moved = may_nap && nap_in_receive(attempt);
    while (!has_moved && (attempt->is_sending ? await_room(connection)
                                              : await_socket_until(connection, POLLIN, deadline)))
        has_moved = try_to_move(attempt);
}

static void pass_moved_bytes(struct attempt *attempt)
{
    size_t left = attempt->moved_bytes;
    for (; attempt->count > 0 && left >= attempt->parts->iov_len; attempt->count--)
        left -= attempt->parts++->iov_len;
    if (attempt->count > 0)
        *attempt->parts =
            (struct iovec){(char *)attempt->parts->iov_base + left, attempt->parts->iov_len - left};
}

static bool move_all(struct direct_connection *connection, struct attempt attempt)
{
    bool has_ring = link_has_ring(attempt.link);
    /* A socket that is full takes far longer to drain than a spin lasts. */
    bool may_spin = has_ring || !attempt.is_sending;
    while (attempt.count > 0) {
        if (!move_at_hand(&attempt) &&
            !(may_spin && spin_until(&connection->spin, try_to_move, &attempt))) {
            if (has_ring)
                sleep_beside_ring(connection, &attempt);
            else
                sleep_on_socket(connection, &attempt);
            if (may_spin)
                spin_note_waking(&connection->spin);
        }
        if (attempt.moved_bytes == 0)
            return false;
        pass_moved_bytes(&attempt);
    }
    return true;
}

/* ---- Bytes ---- */

bool direct_send_parts(struct direct_connection *connection, struct iovec *parts, size_t count,
                       bool is_last)
{
    return move_all(connection, (struct attempt){&connection->link, parts, count,
                                                 .is_sending = true, .is_last = is_last});
}

bool direct_send(struct direct_connection *connection, const void *bytes, size_t size, bool is_last)
{
    return size == 0 ||
           direct_send_parts(connection, &(struct iovec){(void *)bytes, size}, 1, is_last);
}

bool direct_flush(struct direct_connection *connection)
{
    while (!link_flush(&connection->link))
        if (link_has_ended(&connection->link) || !await_room(connection))
            return false;
    return true;
}

bool direct_receive_parts(struct direct_connection *connection, struct iovec *parts, size_t count)
{
    return move_all(connection, (struct attempt){&connection->link, parts, .count = count});
}

bool direct_receive(struct direct_connection *connection, void *target, size_t size)
{
    return size == 0 || direct_receive_parts(connection, &(struct iovec){target, size}, 1);
}

size_t direct_receive_now(struct direct_connection *connection, void *target, size_t size)
{
    struct attempt attempt = {&connection->link, &(struct iovec){target, size}, .count = 1};
    (void)try_to_move(&attempt);
    return attempt.moved_bytes;
}
