"""The processes of a benchmark: daemons, baselines' servers, and workers (programs/worker.h)."""

import contextlib
import re
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

from support.paths import BUILD, DAEMON
from support.processes import Daemon, check, environment, pause
from support.trust import Authority, tls_flags
from support.vault import Vault


class Skipped(Exception):
    """An optional part cannot run here, for the reason given."""


class Worker:
    def __init__(self, *command, **settings):
        self.name = Path(command[0]).name
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=environment(**settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        # The process at the far end, where a benchmark needs to know it.
        self.server = None
        self.stopped = []

    def keep_to_turns(self):
        """Stops both ends outside `turn`, since a peer that polls would take the others' cores."""
        self.stopped = [self.process, self.server]
        self.pause()

    def pause(self):
        for process in self.stopped:
            pause(process)

    def resume(self):
        for process in self.stopped:
            process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def turn(self):
        self.resume()
        yield
        self.pause()

    def send(self, verb, argument=1):
        print(verb, argument, file=self.process.stdin, flush=True)

    def receive(self):
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"{self.name} ended with status {self.process.wait()}")
        return [int(word) for word in line.split()]

    def ask(self, verb, argument=1):
        self.send(verb, argument)
        return self.receive()

    def interrupt(self):
        """The answer of a verb that runs until it is told to stop."""
        print(file=self.process.stdin, flush=True)
        return self.receive()

    def close(self):
        self.resume()
        try:
            self.process.communicate(timeout=20)
        finally:
            self.process.kill()


def need_memory(size):
    available = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])
    if available * 1024 < size:
        raise Skipped(f"it needs {size >> 30} GiB of free memory")


class Stage(contextlib.ExitStack):
    """Starts processes, all on loopback, and ends them with its `with` block."""

    def __enter__(self):
        super().__enter__()
        self.folder = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="gp-", dir="/tmp"))
        )
        self.authority = self.pair = None
        self.built = set()
        return self

    def build(self, target):
        if target not in self.built:
            check("cmake", "--build", BUILD, "--target", target, timeout=900)
            self.built.add(target)

    def start(self, *command, **settings):
        return self.enter_context(contextlib.closing(Worker(*command, **settings)))

    def serve(self, *command, **settings):
        """A process that would not end by itself."""
        server = self.start(*command, **settings)
        self.callback(server.process.kill)
        return server

    def program(self, name):
        self.build(f"bench_{name}")
        return BUILD / f"tests/bench_{name}"

    def worker(self, name, *arguments, **settings):
        return self.start(self.program(name), *arguments, **settings)

    def server_pair(self):
        if not self.authority:
            self.authority = Authority(self.folder / "authority")
            self.pair = self.authority.server()
        return self.pair

    def daemon(self, *flags, tls=False, program=DAEMON, **settings):
        listen = tls_flags(self.server_pair()) if tls else ("--listen", "127.0.0.1:0")
        daemon = Daemon(Path(tempfile.mkdtemp(dir=self.folder)), (*listen, *flags), settings)
        daemon.command[0] = str(program)
        self.callback(daemon.stop)
        # Closed first, or grpcio logs the daemon's farewell among the results.
        self.callback(daemon.start().api.channel.close)
        return daemon

    def host_daemon(self, size, *flags, tls=False, **settings):
        return self.daemon("--backend", "host", "--host-memory", size, *flags, tls=tls, **settings)

    def vault(self):
        self.build("gpupool-vault")
        vault = Vault(Path(tempfile.mkdtemp(dir=self.folder))).start()
        self.callback(vault.stop)
        return vault

    def library(self, daemon, tls=False, **settings):
        """It reaches the daemon over TCP, unless the settings have GPUPOOL_SERVERS."""
        trust = {"GPUPOOL_TLS_CA": self.authority.cert} if tls else {}
        worker = self.worker(
            "library", **{"GPUPOOL_SERVERS": daemon.tcp_address} | trust | settings
        )
        worker.server = daemon.process
        return worker

    def tcp(self, route=lambda port: port):
        """`route` gives the port by which the worker reaches its server's."""
        server = self.serve(self.program("tcp"))
        worker = self.worker("tcp", route(server.receive()[0]))
        worker.server = server.process
        return worker

    def grpc_server(self, tls=False):
        """Its address."""
        files = (self.server_pair().cert, self.pair.key) if tls else ()
        return f"127.0.0.1:{self.worker('grpc_server', *files).receive()[0]}"

    def grpc(self, address=None, tls=False):
        address = address or self.grpc_server(tls)
        return self.worker("grpc_client", address, *(("--ca", self.authority.cert) if tls else ()))

    def caller(self, address, method, requests):
        """The bare gRPC client, making another server's calls."""
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.writelines(struct.pack("I", len(request)) + request for request in requests)
        return self.worker("grpc_client", address, "--method", method, "--requests", file.name)
