"""A vault as a test runs it, and an independent client of its protocol."""

import os
import signal
import socket
import struct
import subprocess
from pathlib import Path

from support.paths import VAULT
from support.processes import environment, wait_until

CLAIM, CLAIM_EMPTY, PUT, DROP, CLEAR, SUSPEND = range(1, 7)
ITEM, WELCOME, BUSY, NOT_EMPTY, DONE, FAILED = range(64, 70)
MESSAGE = struct.Struct("=IIQQ")
JOURNAL = 1


class Vault:
    def __init__(self, folder: Path, *flags, prefix=()):
        folder.mkdir(exist_ok=True)
        self.folder, self.path = folder, folder / "sock"
        self.flags = ["--vault", f"unix:{self.path}"]
        self.command = [str(word) for word in (*prefix, VAULT, "--listen", self.flags[1], *flags)]
        self.process = None

    def start(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self.command, env=environment(), stderr=log)
        wait_until(lambda: "is ready" in self.log or self.process.poll() is not None, "the vault")
        assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def descriptors(self):
        """What each of its open descriptors is, and its path under /proc."""
        found = []
        for link in Path(f"/proc/{self.process.pid}/fd").iterdir():
            try:
                found.append((os.readlink(link), link))
            except FileNotFoundError:
                continue
        return found

    def journals(self):
        return [link for target, link in self.descriptors() if "gpupool-journal" in target]

    def memfd_count(self):
        return sum("memfd:" in target for target, _ in self.descriptors())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process.returncode is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            assert self.process.wait(timeout=60) == 0, self.log


def await_whole(daemon):
    wait_until(lambda: not daemon.api.ListDevices().vault_shortfall, "the vault to hold all")


def await_shortfall(daemon, words):
    wait_until(lambda: words in daemon.api.ListDevices().vault_shortfall, words)


class Visitor:
    """Speaks as a daemon would."""

    def __init__(self, vault):
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.settimeout(60)
        self.link.connect(str(vault.path))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()

    def send(self, kind, key=0, number=0, descriptor=None, version=1):
        descriptors = [] if descriptor is None else [descriptor]
        socket.send_fds(self.link, [MESSAGE.pack(version, kind, key, number)], descriptors)

    def receive(self):
        """Its type, key and number, and the descriptor or None."""
        data, descriptors, _, _ = socket.recv_fds(self.link, 4096, 1)
        version, *fields = MESSAGE.unpack(data)
        assert version == 1
        return *fields, descriptors[0] if descriptors else None

    def ask(self, *arguments, **options):
        self.send(*arguments, **options)
        kind, _, number, _ = self.receive()
        return kind, number

    def take_list(self):
        """After a claim: the number and the descriptor under each key."""
        items = {}
        while (message := self.receive())[0] == ITEM:
            items[message[1]] = message[2:]
        assert message[0] == WELCOME
        return items

    def claim(self, process=None):
        self.send(CLAIM, descriptor=process)
        return self.take_list()
