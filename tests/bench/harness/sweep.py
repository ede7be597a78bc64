"""A call, and writes and reads of several sizes, beside raw TCP and any peers."""

from bench.harness.measures import WAYS, latency, rate, size_name
from bench.harness.results import interleave
from support.paths import MIB

CALL, LARGEST = 0, 64 * MIB


def cases_of(sizes):
    """Each row's title, unit, measure, verb and size. Small ones are times, large ones rates."""
    for size in sizes:
        if size == CALL:
            yield "A call", "µs", latency, "call", size
            continue
        unit, measure = ("µs", latency) if size < MIB else ("GB/s", rate)
        yield from ((f"{way.title()} {size_name(size)}", unit, measure, way, size) for way in WAYS)


def sweep(results, ours, wire, peers, targets, rounds):
    """`targets` has each size's target, or None. The peers' workers have been prepared."""
    ours.ask("prepare", LARGEST)
    wire.ask("prepare", LARGEST)
    workers = {"gpupool": ours, "raw TCP": wire} | peers
    for title, unit, measure, verb, size in cases_of(targets):
        # A row has its rounds to itself, so that the figures of a ratio are close in time.
        measures = {name: measure(worker, verb, size) for name, worker in workers.items()}
        got = interleave(measures, rounds)
        values, baseline = got.pop("gpupool"), got.pop("raw TCP")
        results.compare(title, unit, values, "raw TCP", baseline, targets[size], peers=got)
