"""Small calls over loopback TCP, beside a bare gRPC call and a raw TCP round trip."""

import statistics

from bench.harness.results import Results, interleave, median_us
from bench.harness.workers import Stage

CALLS, BATCH = 500, 256


def mean_us(worker, verb):
    return lambda: statistics.mean(worker.ask(verb, CALLS)) / 1000


def allocations_per_second(worker, verb, count):
    return lambda: BATCH * 1e9 / statistics.median(worker.ask(verb, count))


with Results(__file__) as results, Stage() as stage:
    ours, bare = stage.library(stage.host_daemon("1GiB")), stage.grpc()
    got = interleave(
        {
            "stats": median_us(ours, "call", CALLS),
            "grpc": median_us(bare, "call", CALLS),
            "tcp": median_us(stage.tcp(), "call", CALLS),
            # Means, so that frees which go out now and then in a call of their own count too.
            "pair": mean_us(ours, "allocate_and_free"),
            "grpc mean": mean_us(bare, "call"),
            "singles": allocations_per_second(ours, "singles", 2),
            "batch": allocations_per_second(ours, "batch", 8),
        },
        rounds=25,
    )
    results.compare("memory_stats", "µs", got["stats"], "bare gRPC", got["grpc"], ("<=", 1.15))
    results.compare("memory_stats", "µs", got["stats"], "raw TCP", got["tcp"])
    results.compare(
        "Allocate and free", "µs", got["pair"], "one bare gRPC call", got["grpc mean"], ("<=", 1.4)
    )
    results.compare(
        f"{BATCH} allocations in one batch",
        *("a second", got["batch"], "single calls", got["singles"], (">=", 50)),
    )
