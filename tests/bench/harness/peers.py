"""The systems that gpupool is compared with. One that cannot run here raises Skipped."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

from bench.harness.fetching import PEERS, attempt, fetched, from_conda_forge, from_debian, from_pypi
from bench.harness.network import isolate
from bench.harness.workers import Skipped
from support.paths import BUILD, ROOT
from support.processes import environment, wait_until

PROGRAMS = ROOT / "tests/bench/programs"
# UCX's default segments make reads up to three times slower.
UCX_OVER_TCP = {
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def compiled(stage, name, *flags):
    """The worker of programs/NAME.cpp, optimised as gpupool is. CMake lacks its headers."""
    stage.build("bench_worker")
    program = BUILD / f"tests/bench_{name}"
    inputs = [PROGRAMS / f"{name}.cpp", BUILD / "tests/bench/libbench_worker.a"]
    if not program.exists() or program.stat().st_mtime < max(map(os.path.getmtime, inputs)):
        # The project's headers are C, which spells that attribute in its own way.
        language = ("-std=c++17", "-D_Noreturn=[[noreturn]]")
        attempt("g++", *language, "-O2", "-DNDEBUG", f"-I{ROOT}", *inputs, *flags, "-o", program)
    return program


def python_command(script):
    """Its output goes to a new log in build/peers."""
    log = PEERS / f"{script}.log"
    log.unlink(missing_ok=True)
    return sys.executable, PROGRAMS / f"{script}.py", log


@contextlib.contextmanager
def starting(name):
    try:
        yield
    except ChildProcessError as reason:
        raise Skipped(f"{name} did not start ({reason}); any log is in build/peers") from None


@contextlib.contextmanager
def etcd():
    """Its name with its version, and its address. It has one member, with its data on tmpfs."""
    program = fetched("etcd", "usr/bin/etcd", from_debian("etcd-server")) / "usr/bin/etcd"
    version = attempt(program, "--version").split()[2]
    address = free_address()
    clients, members = (f"http://{host}:{port}" for host, port in (address, free_address()))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as data, tempfile.TemporaryFile("w+") as log:
        command = [
            *(program, "--data-dir", data, "--initial-cluster", f"default={members}"),
            *("--listen-client-urls", clients, "--advertise-client-urls", clients),
            *("--listen-peer-urls", members, "--initial-advertise-peer-urls", members),
        ]
        settings = {k: v for k, v in environment().items() if not k.startswith("ETCD_")}
        with subprocess.Popen(command, env=settings, stderr=log) as process:
            try:
                wait_until(lambda: process.poll() is not None or is_listening(address), "etcd")
                if process.poll() is not None:
                    log.seek(0)
                    raise Skipped(f"etcd did not start: {log.readlines()[-1].strip()}")
                yield f"etcd {version}", clients.removeprefix("http://")
            finally:
                process.kill()


def vma(stage):
    """Its name with its version, and the worker's program."""
    fetch = from_conda_forge("vulkan-memory-allocator", "libvulkan-headers")
    folder = fetched("vma", "include/vma/vk_mem_alloc.h", fetch)
    version = next(folder.glob("conda-meta/vulkan-memory-allocator-*")).name.split("-")[3]
    includes = (f"-I{folder}/include", f"-I{folder}/include/vma")
    return f"VMA {version}", compiled(stage, "vma", *includes)


# ---- Peers for calls and copies. Making one fetches it, and `start` gives its worker. ----


def start_pollers(stage, command, size, settings):
    """Both ends, which find each other through a file, and run only in the worker's turns."""
    card = tempfile.mkdtemp(dir=stage.folder) + "/card"
    server = stage.serve(*command, card, size, **settings)
    server.receive()
    worker = stage.start(*command, card, **settings)
    worker.server = server.process
    worker.ask("prepare", size)
    worker.keep_to_turns()
    return worker


class Ucx:
    NAME, VERSION = "UCX", "1.22.0"

    def __init__(self, stage):
        self.stage = stage
        folder = fetched("ucx", "include/ucp/api/ucp.h", from_conda_forge(f"ucx={self.VERSION}"))
        paths = (f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib")
        self.program = compiled(stage, "ucx", *paths, "-lucp", "-lucs")

    def start(self, size, one_host=False):
        settings = {"UCX_TLS": "sm,self"} if one_host else UCX_OVER_TCP
        return start_pollers(
            self.stage, [self.program], size, settings | {"UCX_LOG_FILE": "stderr"}
        )


class Nixl:
    NAME, VERSION = "NIXL", "1.5.2"

    def __init__(self, stage):
        self.stage = stage
        wheels = from_pypi(f"nixl-cu12=={self.VERSION}", "numpy")
        self.folder = fetched("nixl", "nixl_cu12/_bindings*", wheels)

    def start(self, size, one_host=False):
        # It uses shared memory unless it is told otherwise.
        settings = {"PYTHONPATH": self.folder} | ({} if one_host else UCX_OVER_TCP)
        return start_pollers(self.stage, python_command("nixl_agent"), size, settings)


class Mooncake:
    NAME, VERSION = "Mooncake", "0.3.13.post1"

    def __init__(self, stage):
        self.stage = stage
        wheel = from_pypi(f"mooncake-transfer-engine-non-cuda=={self.VERSION}")
        # It links the RDMA libraries even for TCP.
        rdma = from_debian("libibverbs1", "libnl-3-200", "libnl-route-3-200")
        libraries = fetched("rdma", "usr/lib/*/libibverbs.so.1", rdma).glob("**/lib/*-linux-gnu")
        self.settings = {
            "PYTHONPATH": fetched("mooncake", "mooncake/engine.so", wheel),
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        }

    def start(self, size):
        return start_pollers(self.stage, python_command("mooncake_engine"), size, self.settings)

    def start_cache(self, size):
        worker = self.stage.start(*python_command("mooncake_store"), size, **self.settings)
        worker.receive()
        return worker


class Valkey:
    NAME, VERSION = "Valkey", "9.1.0"

    def __init__(self, stage):
        self.stage, self.server = stage, None
        fetch = from_conda_forge(f"valkey-server={self.VERSION}")
        self.program = fetched("valkey", "bin/valkey-server", fetch) / "bin/valkey-server"

    def start_server(self, *flags):
        host, self.port = address = free_address()
        self.server = self.stage.serve(
            *(self.program, "--bind", host, "--port", self.port, "--save", ""),
            *("--dir", self.stage.folder, "--logfile", PEERS / "valkey.log", *flags),
        ).process
        wait_until(lambda: self.server.poll() is not None or is_listening(address), "Valkey")

    def start(self, size):
        """Each worker is one more client of the same server."""
        if not self.server:
            self.start_server()
        worker = self.stage.worker("valkey", self.port)
        worker.server = self.server
        worker.ask("prepare", size)
        return worker

    def start_cache(self, size):
        self.start_server("--maxmemory", size, "--maxmemory-policy", "allkeys-lru")
        return self.stage.worker("valkey_cache", self.port)


def gather(results, stage, kinds, start):
    """What `start` gives for each peer that is wanted and can run, by its name and version.

    Call it before starting anything else: it moves this process to a network of its own.
    """
    wanted = os.environ.get("GPUPOOL_BENCH_PEERS", " ".join(kind.NAME for kind in kinds)).lower()
    present, started = [], {}
    for kind in kinds:
        if kind.NAME.lower() in wanted:
            with results.optional(kind.NAME):
                present.append(kind(stage))
    # Also with no peers, so that gpupool's figures do not depend on their presence.
    with contextlib.suppress(Skipped):
        isolate()
    for peer in present:
        with results.optional(peer.NAME), starting(peer.NAME):
            isolate()
            started[f"{peer.NAME} {peer.VERSION}"] = start(peer)
    return started
