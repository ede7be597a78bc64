"""How small a device each trace completes on, and how many extents it creates on a roomy one."""

from bench.harness.results import Results
from bench.harness.traces import load_traces
from bench.harness.workers import Stage
from support.paths import GIB, MIB

# The first that completes counts, so the figure is a lower bound.
STEPS = (0.995, 0.99, 0.98, 0.97, 0.95, 0.9, 0.8, 0.5)


def replay(trace, size):
    """The daemon's counters afterwards, or None if memory ran out."""
    with Stage() as stage:
        daemon = stage.host_daemon(size)
        result = daemon.cli("replay", trace.path)
        stats = daemon.api.stats()
    assert result.returncode == 0 or stats.num_oom, result.stderr
    return None if stats.num_oom else stats


with Results(__file__) as results:
    traces = load_traces()
    # Below 1 GiB, rounding to extents decides the figures, and so there is no target.
    large = [trace for trace in traces if trace.peak_bytes > GIB]
    for trace in large or traces:
        peak = trace.peak_bytes
        tight = next(filter(None, (replay(trace, int(peak / step)) for step in STEPS)))
        results.amount(
            f"Efficiency on {trace.name}, at least",
            *("%", [100 * peak / tight.device_total_bytes], (">=", 97) if large else None),
        )
        extents = replay(trace, 4 * peak).extents_created
        results.amount(
            f"Peak for each extent created on {trace.name}",
            *("MiB", [peak / MIB / extents], (">=", 6) if large else None),
        )
