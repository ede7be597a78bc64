"""Mooncake's store as a worker: mooncake_store.py LOG SIZE.

It starts the master and a second process that holds the memory, so that every byte crosses TCP.
The argument of "write" and "read" is the number of objects, which go in one batch, straight from
and into a registered buffer.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import contender
import mooncake
from mooncake.store import MooncakeDistributedStore

MASTER = ("127.0.0.1", 50051)
LOG, SIZE = sys.argv[1], int(sys.argv[2])


def join(segment_bytes):
    store = MooncakeDistributedStore()
    master = "{}:{}".format(*MASTER)
    assert store.setup(MASTER[0], "P2PHANDSHAKE", segment_bytes, 1 << 24, "tcp", "", master) == 0
    return store


def hold():
    # Little to spare, so that the rounds reuse warm pages, but below the level that evicts.
    store = join(SIZE * 3 // 2)
    print(flush=True)
    sys.stdin.read()
    store.close()


class Client:
    def __init__(self):
        self.store = join(0)
        warm = contender.WarmMemory(SIZE)
        self.memory, self.address = warm.bytes, warm.address
        self.keys = []
        assert self.store.register_buffer(self.address, SIZE) == 0
        self.memory[:] = contents = os.urandom(SIZE // 256) * 256
        self.write(1)
        self.memory[:] = bytes(SIZE)
        self.read(1)
        assert self.memory[:] == contents

    def timed(self, batch):
        size = SIZE // len(self.keys)
        addresses = list(range(self.address, self.address + SIZE, size))
        began = time.monotonic_ns()
        codes = batch(self.keys, addresses, [size] * len(addresses))
        elapsed = time.monotonic_ns() - began
        assert min(codes) >= 0, codes
        return elapsed

    def write(self, count):
        """An object cannot be overwritten, so the old ones go first, outside the time."""
        for key in self.keys:
            assert self.store.remove(key, True) == 0
        self.keys = [f"{time.monotonic_ns()}-{i}" for i in range(count)]
        return self.timed(self.store.batch_put_from)

    def read(self, count):
        if len(self.keys) != count:
            self.write(count)
        return self.timed(self.store.batch_get_into)


def await_master(master):
    while master.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(MASTER) == 0:
                return
        time.sleep(0.05)
    sys.exit("the master did not start")


def serve():
    answers = contender.divert_output(LOG)
    program = Path(mooncake.__file__).with_name("mooncake_master")
    children = [subprocess.Popen([program, f"--rpc_port={MASTER[1]}"], stdin=subprocess.DEVNULL)]
    try:
        await_master(children[0])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children.append(subprocess.Popen([sys.executable, *sys.argv, "hold"], **pipes))
        assert b"\n" in children[1].stdout, "the holder did not start"
        client = Client()
        print(file=answers)
        for verb, count in map(str.split, sys.stdin):
            print(getattr(client, verb)(int(count)), file=answers)
        client.store.close()
    finally:
        for child in children:
            child.kill()
            child.wait()


hold() if sys.argv[3:] == ["hold"] else serve()
