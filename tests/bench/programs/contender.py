"""What contender.h is to the workers in C, for peers that have only a Python interface.

"SCRIPT LOG CARD SIZE" offers that much memory, and writes how to reach it into the file CARD.
"SCRIPT LOG CARD" is the worker.
"""

import ctypes
import json
import mmap
import os
import signal
import sys
import time
from pathlib import Path

# A call is a read of as many bytes as REPLY_BYTES in loops.h.
CALL_BYTES = 128


def divert_output(log):
    """Peers print, so their output goes to the log. Gives the stream for the answers."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    return answers


class WarmMemory:
    def __init__(self, size):
        self.size = size
        self.bytes = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(self.address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
        )
        ctypes.memset(self.address, 1, size)


def time_each(act, count):
    times = []
    for _ in range(count):
        began = time.monotonic_ns()
        act()
        times.append(time.monotonic_ns() - began)
    return times


class Verbs:
    def __init__(self, end_type, card):
        self.end_type, self.card = end_type, card

    def prepare(self, size):
        self.memory = WarmMemory(size)
        self.end = self.end_type(self.memory)
        self.end.reach(self.card)
        self.call_once = self.end.action("read", CALL_BYTES)
        return self.resize(size)

    def resize(self, size):
        self.write_all, self.read_all = (self.end.action(way, size) for way in ("write", "read"))
        # An odd period, so that a piece in the wrong place shows.
        contents = (os.urandom(4099) * (size // 4099 + 1))[:size]
        self.memory.bytes[:size] = contents
        self.write_all()
        ctypes.memset(self.memory.address, 0, size)
        self.read_all()
        assert self.memory.bytes[:size] == contents
        return []

    def call(self, count):
        return time_each(self.call_once, count)

    def write(self, count):
        return time_each(self.write_all, count)

    def read(self, count):
        return time_each(self.read_all, count)


def serve(end_type):
    """`end_type(memory)` registers the memory, and has these methods:

    card()             what the other end needs to reach that memory
    reach(card)        connects to the other end
    action(way, size)  a function that writes or reads, and returns once that is acknowledged
    """
    answers, card = divert_output(sys.argv[1]), Path(sys.argv[2])
    if sys.argv[3:]:
        end = end_type(WarmMemory(int(sys.argv[3])))
        card.write_text(json.dumps(end.card()))
        print(file=answers)
        signal.pause()
    verbs = Verbs(end_type, json.loads(card.read_text()))
    for verb, argument in map(str.split, sys.stdin):
        print(*getattr(verbs, verb)(int(argument)), file=answers)
    # The other end may be gone or stopped, and an orderly end would wait for it.
    os._exit(0)
