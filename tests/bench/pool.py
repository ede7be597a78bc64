"""A warm pool alone on each trace, beside Vulkan Memory Allocator's TLSF."""

import statistics

from bench.harness import peers
from bench.harness.results import Results, interleave
from bench.harness.traces import load_traces
from bench.harness.workers import Stage

EVENTS_IN_A_ROUND = 500_000


def ns_for_each_event(worker, trace):
    count = len(trace.events)
    return lambda: statistics.median(worker.ask("replay", 1 + EVENTS_IN_A_ROUND // count)) / count


with Results(__file__) as results, Stage() as stage:
    vma = None
    with results.optional("A warm pool beside VMA"):
        name, vma = peers.vma(stage)
    for trace in load_traces():
        arguments = (trace.pack(stage.folder), 4 * trace.peak_bytes)
        pool = stage.worker("pool", *arguments)
        pool.ask("replay", 3)
        pool.ask("misses")
        workers = {"pool": pool} | ({"vma": stage.start(vma, *arguments)} if vma else {})
        got = interleave({k: ns_for_each_event(w, trace) for k, w in workers.items()}, rounds=15)

        title = f"A warm pool, each event of {trace.name}"
        if misses := pool.ask("misses")[0]:
            title += f" (with {misses:,} misses in all)"
        if vma:
            results.compare(title, "ns", got["pool"], name, got["vma"], ("<=", 2))
        else:
            results.amount(title, "ns", got["pool"])
