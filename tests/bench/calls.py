"""Small calls over loopback TCP, with and without spinning, beside a raw TCP round trip."""

import statistics

from bench.harness.measures import latency, steady_times
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage

BATCH = 256
# Each manner's settings, for both ends, and its target.
MANNERS = {"": ({}, ("<=", 0.65)), ", no spinning": ({"GPUPOOL_SPIN": 0}, ("<=", 1.25))}
# Each call's verb and average. A mean counts any frees that go out now and then by themselves.
CALLS = {
    "memory_stats": ("call", statistics.median),
    "Allocate and free": ("allocate_and_free", statistics.mean),
}


def allocations_per_second(worker, verb):
    return lambda: BATCH * 1e9 / statistics.median(steady_times(worker, verb))


with Results(__file__) as results, Stage() as stage:
    wire = stage.tcp()
    workers = {
        manner: stage.library(stage.host_daemon("1GiB", **settings), **settings)
        for manner, (settings, _) in MANNERS.items()
    }
    for call, (verb, average) in CALLS.items():
        measures = {name: latency(each, verb, average=average) for name, each in workers.items()}
        got = interleave(measures | {"wire": latency(wire, "call", average=average)}, rounds=15)
        for manner, (_, target) in MANNERS.items():
            results.compare(call + manner, "µs", got[manner], "raw TCP", got["wire"], target)

    measures = {verb: allocations_per_second(workers[""], verb) for verb in ("batch", "singles")}
    got = interleave(measures, rounds=9)
    title = f"{BATCH} allocations in one batch"
    results.compare(title, "a second", got["batch"], "single calls", got["singles"])
