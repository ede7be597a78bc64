"""Other people's software, fetched on first use into build/peers. Each is optional."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.harness.workers import Skipped
from support.paths import BUILD, ROOT
from support.processes import environment, wait_until

PEERS = BUILD / "peers"
MOONCAKE = "mooncake-transfer-engine-non-cuda==0.3.13.post1"


def attempt(*command, cwd=None):
    """A command's output. If it fails, the peer is skipped."""
    if not shutil.which(command[0]):
        raise Skipped(f"{command[0]} is not installed")
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        last_line = (result.stderr or result.stdout).strip().rpartition("\n")[2]
        raise Skipped(f"{Path(command[0]).name} failed: {last_line}")
    return result.stdout


def fetched(name, proof, fetch):
    """The peer's folder, which `fetch` fills unless it has a file that matches `proof`."""
    folder = PEERS / name
    if not any(folder.glob(proof)):
        print(f"  Fetching {name} into {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        PEERS.mkdir(exist_ok=True)
        fetch(folder)
    return folder


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def unpacker(*packages):
    """Debian's packages are unpacked, not installed: etcd's would start a server."""

    def unpack(folder):
        folder.mkdir()
        attempt("apt-get", "download", *packages, cwd=folder)
        for package in folder.glob("*.deb"):
            attempt("dpkg-deb", "-x", package, folder)

    return unpack


@contextlib.contextmanager
def etcd():
    """Its name with its version, and its address. It has one member, with its data on tmpfs."""
    program = fetched("etcd", "usr/bin/etcd", unpacker("etcd-server")) / "usr/bin/etcd"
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


def install_vma(folder):
    packages = ("vulkan-memory-allocator", "libvulkan-headers")
    attempt("micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *packages)


def vma(stage):
    """Its name with its version, and the worker's program, optimised as the pool is."""
    folder = fetched("vma", "include/vma/vk_mem_alloc.h", install_vma)
    version = next(folder.glob("conda-meta/vulkan-memory-allocator-*")).name.split("-")[3]
    stage.build("bench_worker")
    program = BUILD / "tests/bench_vma"
    inputs = [ROOT / "tests/bench/programs/vma.cpp", BUILD / "tests/bench/libbench_worker.a"]
    if not program.exists() or program.stat().st_mtime < max(map(os.path.getmtime, inputs)):
        includes = (f"-I{path}" for path in (ROOT, folder / "include", folder / "include/vma"))
        attempt("g++", "-std=c++17", "-O2", "-DNDEBUG", *includes, *inputs, "-o", program)
    return f"VMA {version}", program


def install_mooncake(folder):
    attempt(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, MOONCAKE)


def mooncake(stage, size):
    """Its name with its version, and a worker.

    Mooncake listens on every interface, so it gets a network of its own that has only loopback.
    """
    folder = fetched("mooncake", "mooncake/store.so", install_mooncake)
    # It links the RDMA libraries even for TCP.
    rdma = unpacker("libibverbs1", "libnl-3-200", "libnl-route-3-200")
    libraries = fetched("rdma", "usr/lib/*/libibverbs.so.1", rdma).glob("**/lib/*-linux-gnu")
    isolated = ("unshare", "--map-root-user", "--net")
    attempt(*isolated, "ip", "link", "set", "lo", "up")
    log = PEERS / "mooncake.log"
    script = Path(__file__).with_name("mooncake_worker.py")
    worker = stage.start(
        *(*isolated, sys.executable, script, log, size),
        PYTHONPATH=folder,
        LD_LIBRARY_PATH=":".join(map(str, libraries)),
    )
    try:
        worker.receive()
    except ChildProcessError:
        raise Skipped(f"Mooncake did not start; see {log.name} in build/peers") from None
    return f"Mooncake {MOONCAKE.partition('==')[2]}", worker
