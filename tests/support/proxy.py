"""A link between a client and a daemon that can be slow to connect, or be cut."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, daemon, connect_seconds=0.0):
        self.address = f"unix:{daemon.folder}/proxy"
        self.target = daemon.address.removeprefix("unix:")
        self.connect_seconds = connect_seconds
        self.sockets = []
        self.is_cut = False
        self.listener = socket.create_server(f"{daemon.folder}/proxy", family=socket.AF_UNIX)
        self.spawn(self.accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sockets.append(self.listener)
        self.cut()

    @staticmethod
    def spawn(work, *arguments):
        def quietly():
            with contextlib.suppress(OSError):
                work(*arguments)

        threading.Thread(target=quietly, daemon=True).start()

    def accept(self):
        while True:
            client = self.listener.accept()[0]
            if self.is_cut:
                client.close()
            else:
                self.spawn(self.connect, client)

    def connect(self, client):
        with client, socket.socket(socket.AF_UNIX) as server:
            self.sockets += [client, server]
            time.sleep(self.connect_seconds)
            server.connect(self.target)
            self.spawn(self.relay, server, client)
            self.relay(client, server)

    @staticmethod
    def relay(source, target):
        while data := source.recv(65536):
            target.sendall(data)

    def cut(self, *_):
        self.is_cut = True
        for connection in self.sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def mend(self, *_):
        self.is_cut = False
