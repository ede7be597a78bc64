"""Writes and reads of 256 MiB over loopback TCP, beside Mooncake's store at its best size."""

import statistics

from bench.harness import peers
from bench.harness.results import Results, gb_per_second, interleave
from bench.harness.workers import Stage
from support.paths import MIB

SIZE = 256 * MIB
WAYS = ("write", "read")
OBJECT_COUNTS = (1, 16, 256)


def in_objects(worker, way, count):
    return lambda: SIZE / worker.ask(way, count)[0]


with Results(__file__) as results, Stage() as stage, results.optional("Copies beside Mooncake"):
    name, theirs = peers.mooncake_store(stage, SIZE)
    ours = stage.library(stage.host_daemon("1GiB"))
    ours.ask("prepare", SIZE)
    measures = {way: gb_per_second(ours, way, SIZE) for way in WAYS}
    measures |= {(way, n): in_objects(theirs, way, n) for way in WAYS for n in OBJECT_COUNTS}
    got = interleave(measures, rounds=7)

    for way in WAYS:
        _, best = max((statistics.median(got[way, n]), n) for n in OBJECT_COUNTS)
        baseline = f"{name}, objects of {SIZE // best // MIB} MiB"
        results.compare(f"{way.title()} 256 MiB", "GB/s", got[way], baseline, got[way, best])
