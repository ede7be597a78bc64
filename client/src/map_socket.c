/* Trading a ticket on a server's map socket. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/src/mapping.h"
#include "common/packet.h"
#include "common/units.h"

gpupool_error *map_socket_require_local(const struct server *server)
{
    if (address_is_local(&server->address))
        return NULL;
    return error_new(STATUS_NOT_MAPPABLE,
                     "%s: memory can be mapped or wrapped only on the server's own host; connect "
                     "through its unix socket",
                     server->address.text);
}

static gpupool_error *socket_error(const char *action, const struct sockaddr_un *address)
{
    if (errno == EMFILE || errno == ENFILE)
        return error_new(
            STATUS_LIMIT_EXCEEDED,
            "this process has no descriptor left, and each mapping keeps one; raise ulimit -n");
    bool is_absent = errno == ENOENT || errno == EACCES;
    return error_new(
        is_absent ? STATUS_NOT_MAPPABLE : STATUS_UNAVAILABLE, "cannot %s the map socket %s: %s%s",
        action, address->sun_path, strerror(errno),
        is_absent ? "; a container needs the socket's whole folder, and its group" : "");
}

static gpupool_error *connect_to(const struct server *server, const char *told_path,
                                 struct sockaddr_un *address, int *out)
{
    /* A container may see the folder under another path than the server does. */
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    bool has_path = address_is_unix(&server->address)
                        ? packet_address(server->address.path, address)
                        : (size_t)snprintf(address->sun_path, sizeof address->sun_path, "%s",
                                           told_path) < sizeof address->sun_path &&
                              *told_path;
    if (!has_path)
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
    return errno == EBADF
               ? error_new(STATUS_INVALID_ARGUMENT, "%d is not an open descriptor", descriptor)
               : socket_error("write to", address);
}

static gpupool_error *receive_answer(uint64_t timeout, const struct sockaddr_un *address,
                                     struct map_answer *answer)
{
    struct pollfd wait = {.fd = answer->connection, .events = POLLIN};
    uint64_t deadline = monotonic_ns() + timeout, left;
    while ((left = subtract_floor(deadline, monotonic_ns())) &&
           ppoll(&wait, 1, &(struct timespec){(time_t)(left / SECOND), (long)(left % SECOND)},
                 NULL) <= 0)
        continue;
    /* After this the answer is either here or cannot be sent, and then the server undoes its work.
     */
    if (!left)
        shutdown(answer->connection, SHUT_RD);

    uint8_t packet[MAX_PACKET_BYTES];
    ssize_t size = packet_receive(answer->connection, packet, &answer->descriptor);
    if (size <= 0 && !left)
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
    return *answer->reply->reason
               ? error_new(status_from_name(answer->reply->reason), "%s", answer->reply->message)
               : NULL;
}

gpupool_error *map_socket_call(struct server *server, const PbCreateMapTicketRequest *request,
                               int descriptor, struct map_answer *out)
{
    PbCreateMapTicketResponse *ticket = NULL;
    struct sockaddr_un address;
    *out = (struct map_answer){-1, -1, NULL};
    TRY(map_socket_require_local(server));
    TRY(keeper_explain(server, &request->lease_id, 1,
                       CALL(server, create_map_ticket, request, &ticket)));

    gpupool_error *error = connect_to(server, ticket->socket_path, &address, &out->connection);
    if (!error)
        error = send_ticket(out->connection, ticket->ticket, descriptor, &address);
    if (!error)
        error = receive_answer(server->client->timeout, &address, out);
    wire_free(ticket);
    if (!error)
        return NULL;
    wire_free(out->reply);
    if (out->descriptor >= 0)
        close(out->descriptor);
    if (out->connection >= 0)
        close(out->connection);
    return error_wrap(error, "%s", server->address.text);
}
