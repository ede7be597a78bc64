"""Other people's software, fetched on first use into build/peers."""

import shutil
import subprocess
import sys
from pathlib import Path

from bench.harness.workers import Skipped
from support.paths import BUILD

PEERS = BUILD / "peers"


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


def from_debian(*packages):
    """They are unpacked, not installed: etcd's would start a server."""

    def unpack(folder):
        folder.mkdir()
        attempt("apt-get", "download", *packages, cwd=folder)
        for package in folder.glob("*.deb"):
            attempt("dpkg-deb", "-x", package, folder)

    return unpack


def from_conda_forge(*packages):
    create = ("micromamba", "create", "-q", "-y", "-c", "conda-forge")
    return lambda folder: attempt(*create, "-p", folder, *packages)


def from_pypi(*packages):
    """Without what they depend on, which for these peers includes PyTorch."""
    install = (sys.executable, "-m", "pip", "install", "--no-deps")
    return lambda folder: attempt(*install, "--target", folder, *packages)
