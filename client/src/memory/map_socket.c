#include "client/src/memory/map_socket.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"
#include "common/packet.h"
#include "common/units.h"

gpupool_error *map_socket_require_local(const struct server *server)
{
    if (address_is_local(server->address))
        return NULL;
    return error_new(STATUS_NOT_MAPPABLE,
                     "%s: memory can be mapped or wrapped only on the server's own host; connect "
                     "through its unix socket",
                     server->address->text);
}

static gpupool_error *socket_error(const char *action, const struct sockaddr_un *address)
{
    if (errno == EMFILE || errno == ENFILE)
        return error_new(
            STATUS_LIMIT_EXCEEDED,
            "this process has no descriptor left, and each mapping keeps one; raise ulimit -n");
    if (errno == ENOENT || errno == EACCES)
        return error_new(STATUS_NOT_MAPPABLE,
                         "cannot %s the map socket %s: %s; a container needs the socket's whole "
                         "folder, and its group",
                         action, address->sun_path, strerror(errno));
    return error_new(STATUS_UNAVAILABLE, "cannot %s the map socket %s: %s", action,
                     address->sun_path, strerror(errno));
}

/* A container may see the folder under another path than the server does. So the path that the
 * server gave is used only if this process has none of its own. */
static bool find_address(const struct server *server, const char *told_path,
                         struct sockaddr_un *out)
{
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (address_is_unix(server->address))
        return packet_address(server->address->path, out);
    int length = snprintf(out->sun_path, sizeof out->sun_path, "%s", told_path);
    return length > 0 && (size_t)length < sizeof out->sun_path;
}

static gpupool_error *connect_to(const struct server *server, const char *told_path,
                                 struct sockaddr_un *address, int *out)
{
    if (!find_address(server, told_path, address))
        return error_new(STATUS_NOT_MAPPABLE, "the map socket's path is unknown or too long");
    *out = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*out < 0 || connect(*out, (struct sockaddr *)address, sizeof *address) != 0)
        return socket_error("reach", address);
    return NULL;
}

static gpupool_error *send_ticket(int connection, ProtobufCBinaryData ticket, int descriptor,
                                  const struct sockaddr_un *address)
{
    uint8_t packet[MAX_PACKET_BYTES];
    PbMapRequest request = pb_map_request();
    request.version = MAP_PROTOCOL_VERSION;
    request.ticket = ticket;
    if (ticket.len > sizeof packet / 2)
        return error_new(STATUS_PROTOCOL_ERROR, "the ticket is too long");
    if (packet_send(connection, packet, gpupool__v1__map_request__pack(&request, packet),
                    descriptor))
        return NULL;
    if (errno == EBADF)
        return error_new(STATUS_INVALID_ARGUMENT, "%d is not an open descriptor", descriptor);
    return socket_error("write to", address);
}

/* False if the time runs out first. A signal does not end the wait. */
static bool await_readable(int connection, uint64_t deadline)
{
    struct pollfd wait = {.fd = connection, .events = POLLIN};
    for (uint64_t now = monotonic_ns(); now < deadline; now = monotonic_ns()) {
        struct timespec left = to_timespec(deadline - now);
        if (ppoll(&wait, 1, &left, NULL) > 0)
            return true;
    }
    return false;
}

static gpupool_error *receive_answer(uint64_t timeout, const struct sockaddr_un *address,
                                     struct map_answer *answer)
{
    bool is_late = !await_readable(answer->connection, monotonic_ns() + timeout);
    /* After this, the answer is either here or cannot be sent. If it cannot, the server undoes its
     * work. */
    if (is_late)
        shutdown(answer->connection, SHUT_RD);

    uint8_t packet[MAX_PACKET_BYTES];
    ssize_t size = packet_receive(answer->connection, packet, &answer->descriptor);
    if (size <= 0 && is_late)
        return error_new(STATUS_DEADLINE_EXCEEDED, "the map socket did not answer within %s",
                         format_duration(timeout).text);
    if (size == 0)
        errno = ECONNRESET;
    if (size <= 0)
        return socket_error("read from", address);
    gpupool_error *error =
        wire_unpack_flat(packet, (size_t)size, PB_TYPE(map_response), &answer->reply);
    if (error_is(error, STATUS_INVALID_ARGUMENT))
        return error_restate(error, STATUS_PROTOCOL_ERROR, "%s is not a map socket",
                             address->sun_path);
    TRY(error);
    if (*answer->reply->reason)
        return error_new(status_from_name(answer->reply->reason), "%s", answer->reply->message);
    return NULL;
}

void map_answer_clear(struct map_answer *answer)
{
    wire_free(answer->reply);
    if (answer->descriptor >= 0)
        close(answer->descriptor);
    if (answer->connection >= 0)
        close(answer->connection);
}

static gpupool_error *trade_ticket(struct server *server, const PbCreateMapTicketResponse *ticket,
                                   int descriptor, struct map_answer *out)
{
    struct sockaddr_un address;
    *out = (struct map_answer){-1, -1, NULL};
    gpupool_error *error = connect_to(server, ticket->socket_path, &address, &out->connection);
    if (!error)
        error = send_ticket(out->connection, ticket->ticket, descriptor, &address);
    if (!error)
        error = receive_answer(server->client->timeout, &address, out);
    if (!error)
        return NULL;
    map_answer_clear(out);
    return error_wrap(error, "%s", server->address->text);
}

struct trade {
    struct server *server;
    int descriptor;
    struct map_answer *answer;
};

static gpupool_error *use_ticket(const void *ticket, void *state, struct rpc_attempt *attempt)
{
    const struct trade *trade = state;
    gpupool_error *error = trade_ticket(trade->server, ticket, trade->descriptor, trade->answer);
    /* A daemon that died may have done the work, which the next one then has. */
    attempt->is_answered = !error_is_transport(error);
    /* Since the ticket was issued, it may have run out, or the daemon may have stopped or been
     * replaced. That reads as a bad ticket or a missing socket. Nothing was mapped or wrapped, and
     * another try either works or gives the true cause. */
    attempt->is_worth_repeating =
        error_is(error, STATUS_PERMISSION_DENIED) || error_is(error, STATUS_NOT_MAPPABLE);
    return error;
}

gpupool_error *map_socket_call(struct server *server, const PbCreateMapTicketRequest *request,
                               int descriptor, struct map_answer *out)
{
    TRY(map_socket_require_local(server));
    struct sequel sequel = {use_ticket, &(struct trade){server, descriptor, out}};
    gpupool_error *error = server_call_then(
        server, &UNARY(create_map_ticket, request, server->client->timeout), &sequel);
    return explain_lost_lease(server, &request->lease_id, 1, error);
}
