"""The library when it is held to gRPC, over loopback TCP, beside bare gRPC."""

import statistics

from bench.harness.measures import WAYS, latency
from bench.harness.results import Results, gb_per_second, interleave
from bench.harness.workers import Stage
from support.paths import MIB

SIZE = 256 * MIB


def compare(results, title, unit, measure, bare_measure, target=None):
    got = interleave({"ours": measure, "bare": bare_measure}, rounds=7)
    results.compare(title, unit, got["ours"], "bare gRPC", got["bare"], target)


def both_sides(stage, tls):
    ours = stage.library(stage.host_daemon("1GiB", tls=tls), tls, GPUPOOL_TRANSPORT="grpc")
    sides = ours, stage.grpc(tls=tls)
    for side in sides:
        side.ask("prepare", SIZE)
    return sides


with Results(__file__) as results, Stage() as stage:
    ours, bare = plain = both_sides(stage, tls=False)
    calls = (latency(side, "call") for side in plain)
    compare(results, "memory_stats", "µs", *calls, ("<=", 1.15))
    # Means, so that frees which go out now and then in a call of their own count too.
    pair = latency(ours, "allocate_and_free", average=statistics.mean)
    one_call = latency(bare, "call", average=statistics.mean)
    compare(results, "Allocate and free, beside one call", "µs", pair, one_call, ("<=", 1.4))

    for manner, sides in {"": plain, " over TLS": both_sides(stage, tls=True)}.items():
        for way in WAYS:
            copies = (gb_per_second(side, way, SIZE) for side in sides)
            compare(results, f"{way.title()} 256 MiB{manner}", "GB/s", *copies)
