"""Attaching 2 GiB of sealed memory, against reading as much from the page cache."""

import mmap
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from support.paths import GIB, MIB
from support.processes import Daemon
from support.python import use_package

use_package()

import gpupool  # noqa: E402

SIZE, ROUNDS, TARGET = 2 * GIB, 7, 0.05


def write_file(path):
    piece = random.Random(1).randbytes(16 * MIB)
    with path.open("wb") as file:
        for _ in range(SIZE // len(piece)):
            file.write(piece)
        os.fsync(file.fileno())


def read_file(path, target):
    with path.open("rb", buffering=0) as file, memoryview(target) as view:
        done = 0
        while done < SIZE:
            done += file.readinto(view[done:])


def publish(address, path):
    with gpupool.connect(address) as client:
        lease = client.device().lease()
        name = lease.open_name("weights", "create")
        buffer = lease.alloc(SIZE, mapped=True)
        read_file(path, buffer)
        name.seal([buffer])


def attach(address):
    """All that a new worker does, from having no connection."""
    lease = gpupool.connect(address).device().lease()
    return memoryview(lease.open_name("weights", mapped=True).buffers[0])


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure(address, path):
    """The median seconds of reading, attaching, and then touching every page."""
    # Already in RAM, so that the read pays for no page faults.
    target = bytearray(SIZE)
    read_file(path, target)
    rounds = []
    for _ in range(ROUNDS):
        reading, _ = timed(read_file, path, target)
        attaching, view = timed(attach, address)
        touching, sample = timed(bytes, view[:: mmap.PAGESIZE])
        assert sample == target[:: mmap.PAGESIZE]
        view.release()
        rounds.append((reading, attaching, touching))
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = Path(folder) / "weights"
        daemon = Daemon(Path(folder), ["--backend", "host", "--host-memory", SIZE], {}).start()
        try:
            write_file(path)
            publish(daemon.address, path)
            reading, attaching, touching = measure(daemon.address, path)
        finally:
            daemon.stop()
    print(f"{SIZE // GIB} GiB on the host device, {os.cpu_count()} cores, median of {ROUNDS}")
    for what, seconds in [
        ("read from the page cache", reading),
        ("connect, lease, open and map", attaching),
        ("then touch every page once", touching),
    ]:
        print(f"{what:30}{seconds * 1000:8.1f} ms{seconds / reading:8.1%}")
    is_met = attaching / reading < TARGET
    print(f"Target, attaching in under {TARGET:.0%} of the read: {'met' if is_met else 'MISSED'}")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
