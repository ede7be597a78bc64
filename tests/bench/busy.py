"""A call's 99th percentile on two cores that also run two busy loops, beside the same through gRPC.

This is where spinning can hurt: a thread that spins may keep its core from the one it waits for.
"""

import os

from bench.harness.measures import paced_times, percentile_us, together
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage

CORES = 2
MANNERS = {
    "back to back": lambda worker: together([worker], "call"),
    "1 ms apart": lambda worker: paced_times(worker, 1000),
}


def slowest(times_of, worker):
    return lambda: percentile_us(times_of(worker))


# On a larger machine the loops would disturb nothing.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])

with Results(__file__) as results, Stage() as stage:
    daemon = stage.host_daemon("1GiB")
    workers = {
        "direct": stage.library(daemon),
        "grpc": stage.library(daemon, GPUPOOL_TRANSPORT="grpc"),
    }
    for _ in range(CORES):
        stage.serve("sh", "-c", "while :; do :; done")
    for manner, times_of in MANNERS.items():
        got = interleave(
            {name: slowest(times_of, each) for name, each in workers.items()}, rounds=7
        )
        title = f"Calls {manner} beside two busy loops, 99th percentile"
        results.compare(title, "µs", got["direct"], "through gRPC", got["grpc"], ("<=", 1))
