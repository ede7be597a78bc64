"""An independent client of the map socket."""

import contextlib
import fcntl
import os
import socket
import struct

from support import syscalls
from support.wire import message

# Not every build of Python has these.
F_ADD_SEALS, F_SEAL_SHRINK, F_SEAL_GROW, F_SEAL_WRITE = 1033, 2, 4, 8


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


@contextlib.contextmanager
def slow_to_close():
    """A socket whose last close waits ten minutes for a peer that does not read."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        slow = socket.create_connection(listener.getsockname())
        slow.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while slow.send(bytes(1 << 20)):
                pass
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
        yield slow


@contextlib.contextmanager
def memfd(size, seals=F_SEAL_SHRINK):
    with open(syscalls.memfd_create("own", syscalls.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(size)
        fcntl.fcntl(file, F_ADD_SEALS, seals)
        yield file.fileno()
