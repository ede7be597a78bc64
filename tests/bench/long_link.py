"""Large copies over a MODELLED long link, beside raw TCP over such a link.

The link holds 62.5 MB each round trip, so any window below that shows as a lower rate.
"""

from bench.harness.measures import WAYS
from bench.harness.results import Results, gb_per_second, interleave
from bench.harness.workers import Stage
from support.paths import MIB

SIZE = 256 * MIB
ONE_WAY_MS, BYTES_A_SECOND = 50, 625_000_000
TARGET = (">=", 0.9)

with Results(__file__) as results, Stage() as stage:

    def link_to(port):
        return stage.serve(stage.program("link"), port, ONE_WAY_MS, BYTES_A_SECOND).receive()[0]

    far, near = stage.host_daemon("1GiB"), stage.host_daemon("1GiB")
    far_address = f"127.0.0.1:{link_to(far.tcp_address.partition(':')[2])}"
    ours = stage.library(far, GPUPOOL_SERVERS=f"{far_address},{near.tcp_address}")
    workers = {"gpupool": ours, "raw TCP": stage.tcp(link_to)}
    measures = {"copy": gb_per_second(ours, "copy", SIZE)}
    for name, worker in workers.items():
        worker.ask("prepare", SIZE)
        measures |= {(name, way): gb_per_second(worker, way, SIZE) for way in WAYS}
    ours.ask("prepare_second")
    got = interleave(measures, rounds=3)

    for way in WAYS:
        title = f"{way.title()} 256 MiB"
        results.compare(title, "GB/s", got["gpupool", way], "raw TCP", got["raw TCP", way], TARGET)
    title = "Copy 256 MiB from a near server to the far one"
    results.compare(title, "GB/s", got["copy"], "raw TCP", got["raw TCP", "write"], TARGET)
