"""The CPU time of both ends together, over loopback TCP, beside raw TCP's and Valkey's."""

import ctypes
import functools
import time

from bench.harness import peers
from bench.harness.measures import WAYS, paced_times, size_name
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage
from support.paths import MIB

LARGEST, CALLS, MIB_IN_A_ROUND, PAUSE_US = 64 * MIB, 4000, 256, 1000


def cpu_ns(process):
    """Of all its threads, in the kernel too."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime_ns(clock.value)


def cpu_us_each(worker, work):
    """`work` gives one time for each operation."""
    before = cpu_ns(worker.process) + cpu_ns(worker.server)
    count = len(work())
    return (cpu_ns(worker.process) + cpu_ns(worker.server) - before) / count / 1000


def for_a_call(worker):
    return cpu_us_each(worker, lambda: worker.ask("call", CALLS))


def for_a_lone_call(worker):
    """Here any spinning is in vain. The cost of the pause itself counts on every side."""
    return cpu_us_each(worker, lambda: paced_times(worker, PAUSE_US))


def for_a_mib(way, size, worker):
    worker.ask("resize", size)
    mib_each = size // MIB
    return cpu_us_each(worker, lambda: worker.ask(way, MIB_IN_A_ROUND // mib_each)) / mib_each


ROWS = [
    ("CPU for a call", for_a_call, ("<=", 1.3)),
    ("CPU for a call, with 1 ms between calls", for_a_lone_call, None),
] + [
    (
        f"CPU for a MiB, in {way}s of {size_name(size)}",
        functools.partial(for_a_mib, way, size),
        ("<=", 1.1),
    )
    for size in (MIB, LARGEST)
    for way in WAYS
]

with Results(__file__) as results, Stage() as stage:
    others = peers.gather(results, stage, [peers.Valkey], lambda peer: peer.start(LARGEST))
    workers = {"gpupool": stage.library(stage.host_daemon("1GiB")), "raw TCP": stage.tcp()}
    for worker in workers.values():
        worker.ask("prepare", LARGEST)
    workers |= others
    for title, measure, target in ROWS:
        measures = {name: functools.partial(measure, worker) for name, worker in workers.items()}
        got = interleave(measures, rounds=5)
        values, baseline = got.pop("gpupool"), got.pop("raw TCP")
        results.compare(title, "µs", values, "raw TCP", baseline, target, peers=got)
