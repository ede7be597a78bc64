#include "server/vault/protocol.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/packet.h"

bool vault_send(int socket, enum vault_message_type type, uint64_t key, uint64_t number,
                int descriptor)
{
    struct vault_message message = {VAULT_VERSION, type, key, number};
    return packet_send(socket, &message, sizeof message, descriptor);
}

bool vault_receive(int socket, struct vault_message *out, int *out_descriptor)
{
    uint8_t packet[MAX_PACKET_BYTES];
    ssize_t size = packet_receive(socket, packet, out_descriptor);
    /* A peer that went with packets unread gives this error once, and then what it had sent. */
    if (size < 0 && errno == ECONNRESET)
        size = packet_receive(socket, packet, out_descriptor);
    if (size < 0)
        return false;
    if (size == sizeof *out) {
        memcpy(out, packet, sizeof *out);
        if (out->version == VAULT_VERSION)
            return true;
    }
    if (*out_descriptor >= 0)
        close(*out_descriptor);
    *out_descriptor = -1;
    errno = size == 0 ? EPIPE : EPROTO;
    return false;
}

bool vault_peer_is_own_user(int socket, int *out_pid)
{
    struct ucred peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0)
        return false;
    *out_pid = peer.pid;
    return peer.uid == geteuid();
}
