"""The 99th percentile of small calls while the server works hard.

In a round, one client writes 1 GiB, reads it, frees it and allocates it again, a second allocates
and frees small blocks, and three more make the calls that are timed. The bare gRPC server gets the
same five clients: its free gives the pages back, and its small allocations are plain calls.
"""

import statistics

from bench.harness.leases import check_renewed, renewer
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage, need_memory
from support.paths import GIB

PAUSE_US = 1000


def percentile_us(times):
    return statistics.quantiles(times, n=100, method="inclusive")[-1] / 1000


def under_load(copier, churner, probes):
    """Each probe's times."""
    churner.send("churn", PAUSE_US)
    for probe in probes:
        probe.send("probe", PAUSE_US)
    copier.ask("cycle")
    times = [probe.interrupt() for probe in probes]
    churner.interrupt()
    return times


with Results(__file__) as results, Stage() as stage, results.optional("Calls under load"):
    need_memory(5 * GIB)
    daemon, address = stage.host_daemon(2 * GIB), stage.grpc_server()
    copier, churner, asker = (stage.library(daemon) for _ in range(3))
    renewals = renewer(stage, daemon, [daemon.api.lease(3600)], 1)
    bare_copier, bare_churner, *bare_probes = (stage.grpc(address) for _ in range(5))
    copier.ask("warm", GIB)
    bare_copier.ask("prepare", GIB)
    got = interleave(
        {
            # The third probe calls the idle bare server, and so shows what the machine alone adds.
            "gpupool": lambda: under_load(copier, churner, [asker, renewals, bare_probes[0]]),
            "bare": lambda: under_load(bare_copier, bare_churner, bare_probes),
        },
        rounds=5,
    )
    check_renewed(renewals)

    stats, renewal, idle = ([percentile_us(times[i]) for times in got["gpupool"]] for i in range(3))
    loaded = [percentile_us([time for probe in times for time in probe]) for times in got["bare"]]
    for call, values in {"memory_stats": stats, "Renewal": renewal}.items():
        title = f"{call} under load, 99th percentile"
        results.compare(title, "µs", values, "bare gRPC, same load", loaded, ("<=", 3))
        results.compare(title, "µs", values, "idle bare gRPC beside it", idle)
