"""What tenants and TLS cost, since their connections pass through the daemon's relay.

With GPUPOOL_BENCH_DAEMON, the path of another gpupoold, each kind is compared with that one's.
"""

import os

from bench.harness.results import Results, gb_per_second, interleave, median_us
from bench.harness.workers import Stage
from support.paths import DAEMON, MIB
from support.trust import token_of, write_config

SIZE, CALLS = 256 * MIB, 500
KINDS = ("plain", "with tenants", "with tenants and TLS")
UNITS = {"memory_stats": "µs", "Write 256 MiB": "GB/s", "Read 256 MiB": "GB/s"}


def measures_of(stage, program, kind):
    flags, settings, tls = ["--backend=host", "--host-memory=1GiB"], {}, "TLS" in kind
    if "tenants" in kind:
        flags += ["--config", write_config(stage.folder / "config", {"ann": {}})]
        settings = {"GPUPOOL_TOKEN": token_of("ann")}
    worker = stage.library(stage.daemon(*flags, tls=tls, program=program), tls, **settings)
    worker.ask("prepare", SIZE)
    return {
        (program, kind, "memory_stats"): median_us(worker, "call", CALLS),
        (program, kind, "Write 256 MiB"): gb_per_second(worker, "write", SIZE),
        (program, kind, "Read 256 MiB"): gb_per_second(worker, "read", SIZE),
    }


with Results(__file__) as results, Stage() as stage:
    other = os.environ.get("GPUPOOL_BENCH_DAEMON")
    measures = {}
    for program in filter(None, (DAEMON, other)):
        for kind in KINDS:
            measures |= measures_of(stage, program, kind)
    got = interleave(measures, rounds=15)

    for kind in KINDS:
        for what, unit in UNITS.items():
            row = (f"{what}, {kind}", unit, got[DAEMON, kind, what])
            if other:
                results.compare(*row, "the other daemon", got[other, kind, what])
            elif kind != "plain":
                results.compare(*row, "plain", got[DAEMON, "plain", what])
