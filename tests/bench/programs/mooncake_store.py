"""Mooncake's store as a worker with the verbs of cache_loops.h: mooncake_store.py LOG SIZE.

It starts the master and a second process that holds the memory, so that every byte crosses TCP.
Values go straight from and into a registered buffer.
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
MOST_BATCH_BYTES = 128 << 20
# By default a value that was read cannot be evicted for seconds, and a full store refuses puts.
EVICTING = ["--default_kv_lease_ttl=200", "--eviction_high_watermark_ratio=0.7"]


def join(segment_bytes):
    store = MooncakeDistributedStore()
    master = "{}:{}".format(*MASTER)
    assert store.setup(MASTER[0], "P2PHANDSHAKE", segment_bytes, 1 << 24, "tcp", "", master) == 0
    return store


def hold():
    store = join(SIZE)
    print(flush=True)
    sys.stdin.read()
    store.close()


class Client:
    def __init__(self):
        self.store = join(0)
        self.memory = contender.WarmMemory(MOST_BATCH_BYTES)
        self.put_count = 0
        assert self.store.register_buffer(self.memory.address, MOST_BATCH_BYTES) == 0

    def resize(self, size):
        self.size, self.count = size, 1
        self.memory.bytes[:size] = contents = os.urandom(size)
        self.put(1)
        self.memory.bytes[:size] = bytes(size)
        assert self.get(1)[1] == 1 and self.memory.bytes[:size] == contents
        return []

    def batch(self, count):
        self.count = count
        return []

    def time_batches(self, act, batch_count, must_succeed=False):
        """Of the newest keys. The wait for a full store to evict is not counted."""
        addresses = [self.memory.address + i * self.size for i in range(self.count)]
        sizes = [self.size] * self.count
        elapsed = successes = 0
        for first in range(self.put_count - batch_count * self.count, self.put_count, self.count):
            keys = [f"model@1@0@{first + i:054x}" for i in range(self.count)]
            while keys:
                began = time.monotonic_ns()
                codes = act(keys, addresses[: len(keys)], sizes[: len(keys)])
                elapsed += time.monotonic_ns() - began
                failed = [key for key, code in zip(keys, codes, strict=True) if code < 0]
                successes += len(keys) - len(failed)
                if keys := failed if must_succeed else []:
                    time.sleep(0.05)
        return elapsed, successes

    def put(self, batch_count):
        self.put_count += batch_count * self.count
        return self.time_batches(self.store.batch_put_from, batch_count, must_succeed=True)

    def get(self, batch_count):
        return self.time_batches(self.store.batch_get_into, batch_count)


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
    children = [
        subprocess.Popen([program, f"--rpc_port={MASTER[1]}", *EVICTING], stdin=subprocess.DEVNULL)
    ]
    try:
        await_master(children[0])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children.append(subprocess.Popen([sys.executable, *sys.argv, "hold"], **pipes))
        assert b"\n" in children[1].stdout, "the holder did not start"
        client = Client()
        print(file=answers)
        for verb, count in map(str.split, sys.stdin):
            print(*getattr(client, verb)(int(count)), file=answers)
        client.store.close()
    finally:
        for child in children:
            child.kill()
            child.wait()


hold() if sys.argv[3:] == ["hold"] else serve()
