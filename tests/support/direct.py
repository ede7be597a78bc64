"""An independent client of the direct protocol, which can also stall and break the rules.
common/rpc/direct/protocol.h and ring.h describe what it speaks."""

import collections
import contextlib
import mmap
import os
import re
import select
import socket
import ssl
import struct
import time

import pytest

from support import http2
from support.paths import BUILD, KIB, MIB
from support.wire import TIMEOUT, message, span

MAGIC, ALPN = b"\x89gpupool/1\r\n\r\n", "gpupool/1"
HELLO, FRAME, RANGE = struct.Struct("<16sIIQ"), struct.Struct("<BBHIQQ"), struct.Struct("<4Q")
WITH_RING = 1
CALL, DATA, ANSWER, USE_RING = range(1, 5)
IS_LAST, IS_PART = 1, 2
CODES = {
    "Allocate": 1,
    "Free": 2,
    "GetMemoryStats": 3,
    "RenewLeases": 4,
    "Fill": 5,
    "Copy": 6,
    "OpenSession": 7,
    "Write": 8,
    "Read": 9,
    "FindKeys": 11,
    "DeleteKeys": 12,
    "PutValues": 13,
    "GetValues": 14,
}
FLAT_STATS = 10
STATUSES = {
    int(number): name
    for name, number in re.findall(
        r"^    (\w+) = (\d+)$",
        (BUILD / "python/gpupool/_abi.py").read_text().split("class Status(")[1].split("\n\n\n")[0],
        re.M,
    )
}

Answer = collections.namedtuple("Answer", "status body data")

on_direct_transports = pytest.mark.transports("ring", "socket", "tls")


class Refusal(Exception):
    """Its arguments are the status and the message."""


@contextlib.contextmanager
def turned_down(status, words=""):
    with pytest.raises(Refusal) as caught:
        yield
    assert caught.value.args[0] == status and words in caught.value.args[1], caught.value


def hello(token=None, flags=0, magic=MAGIC):
    return HELLO.pack(magic, flags, len(token or ""), 0) + (token or "").encode()


def frame(kind, body=b"", code=0, flags=0, session=(0, 0), size=None):
    return FRAME.pack(kind, code, flags, len(body) if size is None else size, *session) + body


def call_frame(method, session=(0, 0), flags=0, **fields):
    if method in ("Write", "Read"):
        body = b"".join(RANGE.pack(*each.values()) for each in fields["ranges"])
    else:
        body = message(f"{method}Request")(**fields).SerializeToString()
    return frame(CALL, body, CODES[method], flags, session)


def data_frames(data, is_last=True):
    starts = range(0, len(data) or 1, MIB)
    return b"".join(
        frame(DATA, data[at : at + MIB], flags=IS_LAST * (is_last and at == starts[-1]))
        for at in starts
    )


class Ring:
    """The client's side, with a socket's methods. It wakes the daemon after every change, and
    never relies on being woken, since Python has no memory fences."""

    QUEUE_BYTES, QUEUES_AT = 512 * KIB, 4096
    # Of `signs`.
    WRITTEN, READ, DAEMONS_WRITTEN, DAEMONS_READ, IS_REVOKED = 0, 16, 48, 64, 96

    def __init__(self, link, descriptor):
        self.link, self.descriptor = link, descriptor
        self.memory = mmap.mmap(descriptor, self.QUEUES_AT + 2 * self.QUEUE_BYTES)
        self.signs = memoryview(self.memory).cast("Q")
        self.written = self.read = 0
        self.wake_ups = select.poll()
        self.wake_ups.register(link, select.POLLIN)

    def close(self):
        self.signs.release()
        self.memory.close()
        os.close(self.descriptor)

    def tell(self, sign, position):
        self.signs[sign] = position
        with contextlib.suppress(ConnectionError):
            self.link.send(b"\0")

    def await_count(self, count):
        """0 if the daemon hangs up first."""
        deadline = time.monotonic() + TIMEOUT
        while not count():
            assert time.monotonic() < deadline, "gave up waiting for the ring"
            with contextlib.suppress(ConnectionError):
                if not self.wake_ups.poll(1) or self.link.recv(4096):
                    continue
            break
        return count()

    def sendall(self, data):
        rest = memoryview(data)
        while rest:
            room = self.await_count(
                lambda: self.QUEUE_BYTES - self.written + self.signs[self.DAEMONS_READ]
            )
            if not room:
                raise BrokenPipeError
            at = self.written % self.QUEUE_BYTES
            size = min(len(rest), room, self.QUEUE_BYTES - at)
            self.memory[self.QUEUES_AT + at : self.QUEUES_AT + at + size] = rest[:size]
            self.written += size
            self.tell(self.WRITTEN, self.written)
            rest = rest[size:]

    def recv(self, most):
        waiting = self.await_count(lambda: self.signs[self.DAEMONS_WRITTEN] - self.read)
        at = self.read % self.QUEUE_BYTES
        start = self.QUEUES_AT + self.QUEUE_BYTES + at
        data = self.memory[start : start + min(most, waiting, self.QUEUE_BYTES - at)]
        if self.signs[self.IS_REVOKED]:
            return b""
        self.read += len(data)
        self.tell(self.READ, self.read)
        return data


def dial(daemon, pair=None):
    """A socket on the test's transport, on which nothing has been said yet."""
    link = http2.dial(daemon.library_address)
    link.settimeout(TIMEOUT)
    if link.family != socket.AF_UNIX:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not daemon.ca:
        return link
    context = ssl.create_default_context(cafile=daemon.ca)
    context.set_alpn_protocols([ALPN])
    if pair:
        context.load_cert_chain(pair.cert, pair.key)
    return context.wrap_socket(link, server_hostname="localhost")


def hangs_up(link):
    """Without another byte."""
    try:
        return link.recv(1) == b""
    except (ConnectionError, ssl.SSLError):
        return True


class Connection:
    """`calls` is 0 if the daemon has sent it to gRPC."""

    def __init__(self, daemon, token=None, pair=None, wants_ring=True):
        self.link = self.socket = dial(daemon, pair)
        self.ring = None
        self.send(hello(token, WITH_RING * wants_ring))
        if self.socket.family == socket.AF_UNIX:
            answer, descriptors, *_ = socket.recv_fds(self.socket, HELLO.size, 1)
        else:
            answer, descriptors = self.receive(HELLO.size), []
        magic, flags, _, self.calls = HELLO.unpack(answer)
        assert (magic.rstrip(b"\0"), flags) == (MAGIC, WITH_RING * len(descriptors))
        if descriptors:
            self.send(frame(USE_RING))
            self.link = self.ring = Ring(self.socket, descriptors[0])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self.ring:
            self.ring.close()
        self.ring = None
        self.socket.close()

    def send(self, data):
        self.link.sendall(data)

    def receive(self, size):
        data = bytearray()
        while len(data) < size:
            if not (more := self.link.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return bytes(data)

    def is_hung_up_on(self):
        return hangs_up(self.link)

    def answer(self):
        """With the DATA that comes before it."""
        pieces = []
        while True:
            kind, code, _, size, *_ = FRAME.unpack(self.receive(FRAME.size))
            body = self.receive(size)
            if kind == ANSWER:
                return Answer(STATUSES[code], body, b"".join(pieces))
            assert kind == DATA and 0 < size <= MIB
            pieces.append(body)

    def result(self, method):
        """The reply, or a Read's bytes."""
        status, body, data = self.answer()
        if status != "OK":
            raise Refusal(status, body.decode())
        return data if method == "Read" else message(f"{method}Response").FromString(body)

    def call(self, method, data=b"", **fields):
        self.send(call_frame(method, **fields) + (data_frames(data) if method == "Write" else b""))
        return self.result(method)

    def allocate(self, lease, size):
        return self.call("Allocate", lease_id=lease, specs=[{"size_bytes": size}]).allocations[0]

    def write(self, block, data, offset=0):
        reply = self.call("Write", data, ranges=[span(block, offset, len(data))])
        assert reply.written_bytes == len(data)

    def read(self, block, offset=0, size=None):
        return self.call("Read", ranges=[span(block, offset, size)])

    def stats(self):
        return self.call("GetMemoryStats").stats
