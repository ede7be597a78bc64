"""The 99th percentile of small calls while the server works hard.

In a round, one client writes 1 GiB, reads it, frees it and allocates it again, a second allocates
and frees small blocks, and three more make the calls that are timed. The bare gRPC server gets the
same five clients: its free gives the pages back, and its small allocations are plain calls. It is
the baseline for clients that are held to gRPC, and those are the baseline for the direct transport.
"""

from bench.harness.leases import check_renewed, renewer
from bench.harness.measures import percentile_us
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage, need_memory
from support.paths import GIB

PAUSE_US = 1000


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
    need_memory(7 * GIB)
    daemon, address = stage.host_daemon(4 * GIB), stage.grpc_server()
    direct_copier, direct_churner, direct_asker = (stage.library(daemon) for _ in range(3))
    copier, churner, asker = (stage.library(daemon, GPUPOOL_TRANSPORT="grpc") for _ in range(3))
    renewals = renewer(stage, daemon, [daemon.api.lease(3600)], 1)
    bare_copier, bare_churner, *bare_probes = (stage.grpc(address) for _ in range(5))
    direct_copier.ask("warm", GIB)
    copier.ask("warm", GIB)
    bare_copier.ask("prepare", GIB)
    got = interleave(
        {
            "direct": lambda: under_load(
                direct_copier, direct_churner, [direct_asker, renewals, bare_probes[0]]
            ),
            # The third probe calls the idle bare server, and so shows what the machine alone adds.
            "grpc": lambda: under_load(copier, churner, [asker, renewals, bare_probes[0]]),
            "bare": lambda: under_load(bare_copier, bare_churner, bare_probes),
        },
        rounds=5,
    )
    check_renewed(renewals)

    stats, renewal, idle = ([percentile_us(times[i]) for times in got["grpc"]] for i in range(3))
    loaded = [percentile_us([time for probe in times for time in probe]) for times in got["bare"]]
    direct = [percentile_us(times[0]) for times in got["direct"]]
    results.compare("memory_stats under load, 99th percentile", "µs", direct, "through gRPC", stats)
    for call, values in {"memory_stats": stats, "Renewal": renewal}.items():
        title = f"{call} through gRPC under load, 99th percentile"
        results.compare(title, "µs", values, "bare gRPC, same load", loaded, ("<=", 3))
        results.compare(title, "µs", values, "idle bare gRPC beside it", idle)
