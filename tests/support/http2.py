"""HTTP/2 written by hand, for the calls that no gRPC library would leave unfinished."""

import contextlib
import functools
import select
import socket
import ssl
import struct

from support.wire import METHODS, path_of

DATA, HEADERS, RST_STREAM, SETTINGS, PING = 0, 1, 3, 4, 6
END_HEADERS, FRAME_BYTES = 4, 16384


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0)


def hpack_string(text):
    size, length = len(text), [min(len(text), 127)]
    if size >= 127:
        size -= 127
        while size >= 128:
            length.append(size % 128 + 128)
            size //= 128
        length.append(size)
    return bytes(length) + text.encode()


def call(stream, method, token=None, **more):
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": path_of(METHODS[method]),
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    } | ({"authorization": f"Bearer {token}"} if token else {})
    block = b"".join(b"\0" + hpack_string(k) + hpack_string(v) for k, v in (headers | more).items())
    return frame(HEADERS, END_HEADERS, stream, block)


def unfinished_message(stream, announced, sent):
    data = struct.pack(">BI", 0, announced) + bytes(sent)
    starts = range(0, len(data), FRAME_BYTES)
    return b"".join(frame(DATA, 0, stream, data[at : at + FRAME_BYTES]) for at in starts)


def dial(address, source=None):
    if address.startswith("unix:"):
        link = socket.socket(socket.AF_UNIX)
        link.connect(address.removeprefix("unix:"))
        return link
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), 60, source and (source, 0))


@functools.cache
def trusting(ca):
    context = ssl.create_default_context(cafile=ca)
    context.set_alpn_protocols(["h2"])
    return context


def dial_tls(address, ca):
    return trusting(ca).wrap_socket(dial(address), server_hostname="localhost")


def client_hello(ca):
    """The first flight of TLS, which costs a server far more to answer than a peer to repeat."""
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        trusting(ca).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="localhost").do_handshake()
    return outgoing.read()


@contextlib.contextmanager
def crowd(address, count, greeting=b"", source=None):
    """So many connections, which say the same and then nothing."""
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(dial(address, source)) for _ in range(count)]
        for link in links:
            with contextlib.suppress(ConnectionError):
                link.sendall(greeting)
        yield links


def push(links, data, patience=0.3):
    """Sends `data` on each link and reads nothing, until the daemon takes no more."""
    left, ready = {link.fileno(): (link, memoryview(data)) for link in links}, select.poll()
    for link in links:
        link.setblocking(False)
        ready.register(link, select.POLLOUT)
    while left and (events := ready.poll(patience * 1000)):
        for number, _ in events:
            link, rest = left.pop(number)
            try:
                rest = rest[link.send(rest[: 16 * FRAME_BYTES]) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                pass
            except OSError:
                rest = b""
            if rest:
                left[number] = (link, rest)
            else:
                ready.unregister(number)


def on_streams(count, frames):
    return b"".join(frames(stream) for stream in range(1, 2 * count, 2))


def floods(token=None):
    """What a connection can send to make the daemon hold, or do, as much as it will."""

    def unfinished(count, announced, sent):
        return lambda: on_streams(
            count, lambda n: call(n, "Check", token) + unfinished_message(n, announced, sent)
        )

    def single_bytes(n):
        start = call(n, "Check", token) + unfinished_message(n, 16_000, 0)
        return start + frame(DATA, 0, n, b"x") * 15_000

    return {
        "no messages": lambda: on_streams(600, lambda n: call(n, "Check", token)),
        "large messages": unfinished(16, 8 << 20, 60_000),
        "small messages": unfinished(64, 16_000, 15_999),
        "single bytes": lambda: on_streams(8, single_bytes),
        "unfinished headers": lambda: call(1, "Check", token, padding="x" * 7000)[:-1],
        "refused calls": lambda: on_streams(
            2000, lambda n: call(n, "TrimPool", token, padding="x" * 500)
        ),
        "resets": lambda: on_streams(
            2000, lambda n: call(n, "Watch", token) + frame(RST_STREAM, 0, n, bytes(4))
        ),
        "settings": lambda: call(1, "Watch", token) + frame(SETTINGS, 0, 0) * 50_000,
        "pings": lambda: call(1, "Watch", token) + frame(PING, 0, 0, bytes(8)) * 50_000,
    }
