"""An independent client of the map socket."""

import os
import socket

from support.wire import message


class Refused(Exception):
    pass


def connect(daemon):
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(60)
    link.connect(daemon.address.removeprefix("unix:") + ".map")
    return link


def exchange(daemon, packet, descriptors=()):
    """The connection, the reply and the descriptor, if one came."""
    link = connect(daemon)
    socket.send_fds(link, [packet], descriptors) if descriptors else link.send(packet)
    data, received, _, _ = socket.recv_fds(link, 4096, 4)
    reply = message("MapResponse").FromString(data)
    if reply.reason:
        link.close()
        assert not received
        raise Refused(f"{reply.reason}: {reply.message}")
    return link, reply, received[0] if received else None


def redeem(daemon, ticket, descriptors=(), version=1):
    request = message("MapRequest")(version=version, ticket=ticket)
    return exchange(daemon, request.SerializeToString(), descriptors)


def ticket_for(api, block, **fields):
    return api.CreateMapTicket(lease_id=block.lease_ids[0], allocation_id=block.id, **fields).ticket


def count_as_mapped(daemon, api, block):
    """A connection that stands for a mapping, without the memory."""
    link, _, descriptor = redeem(daemon, ticket_for(api, block))
    os.close(descriptor)
    return link
