"""Measures for `interleave` that take about as long on a fast side as on a slow one."""

import statistics
import time

from support.paths import KIB, MIB

WAYS = ("write", "read")
SHORTEST_RUN_NS, LONGEST_RUN = 20_000_000, 4**7
# That of time_spell in programs/loops.c.
SPELL_SECONDS = 0.5


def size_name(size):
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def steady_times(worker, verb, size=None):
    """The times of a run that is long enough to judge. The shorter ones before it warm up.

    A size is that of the copies. Setting it makes the worker check a copy's bytes.
    """
    with worker.turn():
        if size:
            worker.ask("resize", size)
        times = worker.ask(verb, 1)
        while True:
            times = worker.ask(verb, 4 * len(times))
            if sum(times) >= SHORTEST_RUN_NS or len(times) >= LONGEST_RUN:
                return times


def latency(worker, verb, size=None, average=statistics.median):
    """In µs."""
    return lambda: average(steady_times(worker, verb, size)) / 1000


def rate(worker, verb, size):
    """In GB/s."""
    return lambda: size / statistics.median(steady_times(worker, verb, size))


def percentile_us(times):
    """The 99th."""
    return statistics.quantiles(times, n=100, method="inclusive")[-1] / 1000


def together(workers, verb):
    """All the times of one spell in which every worker repeats the operation."""
    # Late enough for the last worker to have heard of it.
    start_ns = time.monotonic_ns() + 50_000_000
    for worker in workers:
        worker.send(f"{verb}_from", start_ns)
    return [each for worker in workers for each in worker.receive()]


def paced_times(worker, pause_us):
    """The times of one spell of calls, with a pause after each."""
    worker.send("probe", pause_us)
    time.sleep(SPELL_SECONDS)
    return worker.interrupt()
