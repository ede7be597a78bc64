"""A link between a client and a daemon. It can be slow to connect, be cut, or stall in one
direction, and it reorders nothing."""

import contextlib
import queue
import socket
import threading
import time

from support.direct import MAGIC

REQUESTS, REPLIES = "requests", "replies"
# A link that heals lets a call take effect before it delivers the cancel that was sent after it.
HEALING_PAUSE_SECONDS = 0.05


def spawn(work, *arguments):
    def quietly():
        with contextlib.suppress(OSError):
            work(*arguments)

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


def shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Direction:
    """What it has taken from the source, it delivers even if the source has gone since."""

    def __init__(self, source, target, is_stalled):
        self.source, self.target = source, target
        self.is_open = threading.Event()
        self.chunks = queue.Queue()
        self.held_bytes = 0
        self.first_byte = None
        if not is_stalled:
            self.is_open.set()
        self.threads = [spawn(self.take), spawn(self.deliver)]

    def take(self):
        try:
            while data := self.source.recv(1 << 20):
                self.first_byte = self.first_byte or data[:1]
                is_held = not self.is_open.is_set()
                self.held_bytes += len(data) * is_held
                self.chunks.put((data, is_held))
        finally:
            self.chunks.put((b"", False))

    def deliver(self):
        try:
            while True:
                data, was_held = self.chunks.get()
                self.is_open.wait()
                if not data:
                    break
                self.target.sendall(data)
                if was_held:
                    time.sleep(HEALING_PAUSE_SECONDS)
        finally:
            with contextlib.suppress(OSError):
                self.target.shutdown(socket.SHUT_WR)


class Proxy:
    def __init__(self, daemon, connect_seconds=0.0, name="proxy"):
        path = daemon.folder / name
        self.address = f"unix:{path}"
        self.target = daemon.address.removeprefix("unix:")
        self.connect_seconds = connect_seconds
        self.lock = threading.Lock()
        self.connections = []
        self.is_cut = False
        self.refused_count = 0
        self.stalled_direction = None
        self.listener = socket.create_server(str(path), family=socket.AF_UNIX)
        path.with_name(f"{name}.map").symlink_to(f"{self.target}.map")
        spawn(self.accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shut(self.listener)
        self.listener.close()
        self.cut()
        self.heal()

    def accept(self):
        while True:
            client = self.listener.accept()[0]
            if self.is_cut:
                client.close()
                self.refused_count += 1
            else:
                spawn(self.connect, client)

    def connect(self, client):
        with client, socket.socket(socket.AF_UNIX) as server:
            time.sleep(self.connect_seconds)
            server.connect(self.target)
            with self.lock:
                if self.is_cut:
                    return
                connection = {
                    REQUESTS: Direction(client, server, self.stalled_direction == REQUESTS),
                    REPLIES: Direction(server, client, self.stalled_direction == REPLIES),
                }
                self.connections.append(connection)
            connection[REQUESTS].threads[1].join()
            shut(server)
            shut(client)
            for direction in connection.values():
                direction.threads[0].join()
            connection[REPLIES].threads[1].join()
            with self.lock:
                self.connections.remove(connection)

    def directions(self, *names):
        with self.lock:
            return [each[name] for each in self.connections for name in names]

    def direct_requests(self):
        return [each for each in self.directions(REQUESTS) if each.first_byte == MAGIC[:1]]

    def cut(self, *_):
        self.is_cut = True
        for direction in self.directions(REQUESTS, REPLIES):
            shut(direction.source)

    def mend(self, *_):
        self.is_cut = False

    def stall(self, name):
        """New connections stall too, until `reroute`."""
        self.stalled_direction = name
        for direction in self.directions(name):
            direction.held_bytes = 0
            direction.is_open.clear()

    def stall_some(self, name, random):
        for direction in self.directions(name):
            if random.getrandbits(1):
                direction.is_open.clear()

    def held_bytes(self, name):
        return max((direction.held_bytes for direction in self.directions(name)), default=0)

    def reroute(self):
        self.stalled_direction = None

    def reset(self):
        """Breaks the client's side of each connection. The daemon hears of it in its turn."""
        self.reroute()
        for direction in self.directions(REQUESTS):
            shut(direction.source)

    def heal(self):
        self.reroute()
        for direction in self.directions(REQUESTS, REPLIES):
            direction.is_open.set()
