#include "client/src/calls/transport/direct/dial.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>

#include "client/src/calls/transport/direct/tls.h"
#include "common/dns.h"
#include "common/packet.h"
#include "common/rpc/sockets.h"

/* ---- The socket ---- */

struct dialing {
    const struct rpc_peer *peer;
    const struct address *address; /* The peer's, when this began. */
    bool may_be_listening;         /* Something other than a refusal kept it from connecting. */
};

static bool is_refusal(int failure)
{
    return failure == ECONNREFUSED || failure == ENOENT;
}

/* NULL after any failure. */
static struct direct_connection *connect_to(struct dialing *dialing, const struct sockaddr *address,
                                            socklen_t size, uint64_t deadline)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct direct_connection *connection =
        fd < 0 ? NULL : direct_connection_new(fd, dialing->peer, dialing->address);
    if (!connection) {
        dialing->may_be_listening = true;
        return NULL;
    }
    connection->deadline = deadline;
    int failure = connect(fd, address, size) == 0 ? 0 : errno;
    if (failure == EINPROGRESS && direct_await_socket(connection, POLLOUT))
        (void)getsockopt(fd, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){sizeof failure});
    if (!failure && direct_allow_naps(connection))
        return connection;
    if (!is_refusal(failure))
        dialing->may_be_listening = true;
    direct_connection_free(connection);
    return NULL;
}

static struct direct_connection *connect_unix(struct dialing *dialing, uint64_t deadline)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    memcpy(name.sun_path, dialing->address->path, sizeof name.sun_path);
    return connect_to(dialing, (struct sockaddr *)&name, sizeof name, deadline);
}

/* The address has a number for its host, so nothing is looked up. */
static struct direct_connection *connect_tcp(struct dialing *dialing, const struct address *address,
                                             uint64_t deadline)
{
    struct addrinfo *found = NULL;
    error_free(address_resolve(address, &found));
    if (!found) {
        dialing->may_be_listening = true;
        return NULL;
    }
    struct direct_connection *connection =
        connect_to(dialing, found->ai_addr, found->ai_addrlen, deadline);
    freeaddrinfo(found);
    if (connection) {
        socket_set_option(connection->link.socket.fd, IPPROTO_TCP, TCP_NODELAY, 1);
        socket_end_keep_alive(&connection->link.socket);
    }
    return connection;
}

/* Each of the name's addresses gets an equal share of the time that is left. */
static struct direct_connection *connect_by_name(struct dialing *dialing, uint64_t deadline)
{
    struct dns_lookup *lookup = NULL;
    error_free(dns_start(dialing->address, &lookup));
    const struct dns_result *found = lookup ? dns_wait(lookup, deadline) : NULL;
    struct direct_connection *connection = NULL;
    dialing->may_be_listening = !found || !found->is_final;
    for (size_t i = 0; found && i < found->count && !connection; i++) {
        uint64_t now = monotonic_ns();
        connection = connect_tcp(dialing, &found->addresses[i],
                                 now + subtract_floor(deadline, now) / (found->count - i));
    }
    dns_release(lookup);
    return connection;
}

static struct direct_connection *open_socket(struct dialing *dialing, uint64_t deadline)
{
    if (address_is_unix(dialing->address))
        return connect_unix(dialing, deadline);
    if (address_has_host_name(dialing->address))
        return connect_by_name(dialing, deadline);
    return connect_tcp(dialing, dialing->address, deadline);
}

bool direct_finds_nobody(const struct rpc_peer *peer, uint64_t deadline)
{
    struct dialing dialing = {.peer = peer, .address = peer->address};
    struct direct_connection *connection = open_socket(&dialing, deadline);
    bool is_nobody = !connection && !dialing.may_be_listening;
    direct_connection_free(connection);
    return is_nobody;
}

/* ---- The hellos ---- */

/* It stays on the socket if the ring cannot be mapped. */
static bool move_to_ring(struct direct_connection *connection, int descriptor)
{
    struct link *link = &connection->link;
    struct frame frame = {.kind = FRAME_USE_RING};
    struct ring ring;
    if (!ring_attach(&ring, link->socket.fd, descriptor))
        return true;
    if (!direct_send(connection, &frame, sizeof frame, true) || !direct_flush(connection)) {
        ring_close(&ring);
        return false;
    }
    link_use_ring(link, ring);
    return true;
}

static enum dial_result receive_hello(struct direct_connection *connection)
{
    static const struct hello expected = {.magic = DIRECT_MAGIC};
    struct hello hello = {0};
    uint8_t *bytes = (uint8_t *)&hello;
    /* An HTTP/2 server's first frame may be shorter than a hello, so the first byte decides. */
    if (!direct_receive(connection, bytes, 1))
        return DIAL_FAILED;
    if (bytes[0] != DIRECT_FIRST_BYTE)
        return DIAL_ONLY_GRPC;
    if (!direct_receive(connection, bytes + 1, sizeof hello - 1))
        return DIAL_FAILED;
    if (memcmp(hello.magic, expected.magic, sizeof hello.magic) != 0)
        return DIAL_ONLY_GRPC;
    connection->served_calls = hello.calls;
    return hello.calls ? DIAL_CONNECTED : DIAL_FAILED;
}

static enum dial_result greet(struct direct_connection *connection, bool is_unix)
{
    const char *token = connection->token ? connection->token : "";
    struct hello hello = {.magic = DIRECT_MAGIC,
                          .flags = is_unix ? HELLO_WITH_RING : 0,
                          .token_bytes = (uint32_t)strlen(token)};
    if (!direct_send(connection, &hello, sizeof hello, false) ||
        !direct_send(connection, token, hello.token_bytes, true) || !direct_flush(connection) ||
        (is_unix && !direct_await_socket(connection, POLLIN)))
        return DIAL_FAILED;

    /* A relay, a security module or the limit on descriptors may keep the ring's from coming. */
    int descriptor = is_unix ? packet_peek_descriptor(connection->link.socket.fd) : -1;
    enum dial_result result = receive_hello(connection);
    if (descriptor >= 0) {
        if (result == DIAL_CONNECTED && !move_to_ring(connection, descriptor))
            result = DIAL_FAILED;
        close(descriptor);
    }
    return result;
}

static enum dial_result set_up(struct direct_connection *connection, const struct rpc_peer *peer,
                               const char *token)
{
    if (token) {
        connection->token = strdup(token);
        if (!connection->token)
            return DIAL_FAILED;
    }
    if (credentials_use_tls(peer->credentials, peer->address)) {
        if (!direct_shake_hands(connection, peer))
            return DIAL_FAILED;
        if (!tls_has_chosen_direct(connection->link.tls.session))
            return DIAL_ONLY_GRPC;
    }
    return greet(connection, address_is_unix(peer->address));
}

enum dial_result direct_dial(const struct rpc_peer *peer, const char *token, uint64_t deadline,
                             struct direct_connection **out)
{
    struct dialing dialing = {.peer = peer, .address = peer->address};
    struct direct_connection *connection = open_socket(&dialing, deadline);
    if (!connection)
        return dialing.may_be_listening && peer->address == dialing.address ? DIAL_FAILED
                                                                            : DIAL_NOBODY;
    connection->deadline = deadline;
    enum dial_result result = set_up(connection, peer, token);
    if (result == DIAL_CONNECTED)
        *out = connection;
    else
        direct_connection_free(connection);
    return result;
}
