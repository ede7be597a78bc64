"""Other kinds of large copy over loopback TCP, each beside a plain copy of warm memory."""

from bench.harness.measures import WAYS, rate
from bench.harness.results import Results, gb_per_second, interleave
from bench.harness.workers import Stage
from support.paths import MIB

SIZE, SCATTERED_SIZE = 64 * MIB, 256 * MIB


def prepared(stage, size, server_count=1):
    daemons = [stage.host_daemon("1GiB") for _ in range(server_count)]
    worker = stage.library(daemons[0], GPUPOOL_SERVERS=",".join(d.tcp_address for d in daemons))
    worker.ask("prepare", size)
    return worker


def compare(results, title, measure, baseline, baseline_measure, target=None):
    got = interleave({"ours": measure, "baseline": baseline_measure}, rounds=7)
    results.compare(title, "GB/s", got["ours"], baseline, got["baseline"], target)


with Results(__file__) as results, Stage() as stage:
    warm_write = ("a warm write", rate(prepared(stage, SIZE), "write", SIZE))

    worker = prepared(stage, SIZE)
    worker.ask("check_fresh")
    fresh = rate(worker, "write_fresh", SIZE)
    compare(results, "Allocate, write 64 MiB and free", fresh, *warm_write, (">=", 0.7))

    worker = prepared(stage, SIZE, server_count=2)
    worker.ask("prepare_second")
    compare(results, "Copy 64 MiB between two servers", rate(worker, "copy", SIZE), *warm_write)

    worker = prepared(stage, SCATTERED_SIZE)
    worker.ask("scatter")
    for way in WAYS:
        compare(
            *(results, f"{way.title()} 256 MiB as 4,096 scattered pieces"),
            gb_per_second(worker, f"{way}_scattered", SCATTERED_SIZE),
            *("contiguous", gb_per_second(worker, way, SCATTERED_SIZE), (">=", 0.8)),
        )
