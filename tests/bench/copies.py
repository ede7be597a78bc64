"""Writes and reads of 256 MiB between two processes' warm memory, over loopback TCP."""

from bench.harness.results import Results, gb_per_second, interleave
from bench.harness.workers import Stage
from support.paths import MIB

SIZE = 256 * MIB
WAYS = ("write", "read")

# What is measured, how it is named, its baseline and the target.
ROWS = [
    ("gpupool", "256 MiB", "raw TCP", (">=", 0.9)),
    ("gpupool", "256 MiB", "bare gRPC", None),
    ("scattered", "4,096 scattered pieces", "gpupool", (">=", 0.8)),
    ("gpupool with TLS", "256 MiB over TLS", "raw TCP", (">=", 0.35)),
    ("gpupool with TLS", "256 MiB over TLS", "bare gRPC with TLS", None),
]

with Results(__file__) as results, Stage() as stage:
    workers = {
        "gpupool": stage.library(stage.host_daemon("1GiB")),
        "gpupool with TLS": stage.library(stage.host_daemon("1GiB", tls=True), tls=True),
        "raw TCP": stage.tcp(),
        "bare gRPC": stage.grpc(),
        "bare gRPC with TLS": stage.grpc(tls=True),
    }
    measures = {}
    for name, worker in workers.items():
        worker.ask("prepare", SIZE)
        measures |= {(name, way): gb_per_second(worker, way, SIZE) for way in WAYS}
    workers["gpupool"].ask("scatter")
    for way in WAYS:
        measures["scattered", way] = gb_per_second(workers["gpupool"], f"{way}_scattered", SIZE)
    got = interleave(measures, rounds=25)

    for side, title, baseline, target in ROWS:
        for way in WAYS:
            results.compare(
                f"{way.title()} {title}",
                *("GB/s", got[side, way]),
                *("contiguous" if side == "scattered" else baseline, got[baseline, way], target),
            )
