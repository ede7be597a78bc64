"""Real workloads through the clika_rt table: the counters must equal what the trace implies."""

import itertools

import pytest

from support.paths import DEMO_TRACE, GIB, ROOT, TRACES

LARGE_TRACE = ROOT / "examples/train-large.trace"
SHARED = sorted(TRACES.glob("*.trace"))
MISSING = pytest.param(None, marks=pytest.mark.skip(reason=f"there are no traces in {TRACES}"))


def implied(path):
    """The counters after a trace, and its peak as asked for."""
    live = {}
    counters = dict.fromkeys(
        ("active_bytes", "requested_bytes", "peak_active_bytes", "num_allocs", "num_frees"), 0
    )
    peak = 0
    for words in (line.split("#")[0].split() for line in path.read_text().splitlines()):
        if not words:
            continue
        sign = 1 if words[0] == "a" else -1
        size = live.setdefault(words[1], int(words[2])) if sign > 0 else live.pop(words[1])
        counters["requested_bytes"] += sign * size
        counters["active_bytes"] += sign * (-(-size // 256) * 256)
        counters["num_allocs" if sign > 0 else "num_frees"] += size > 0
        counters["peak_active_bytes"] = max(counters["peak_active_bytes"], counters["active_bytes"])
        peak = max(peak, counters["requested_bytes"])
    return counters, peak


def observed(api, names):
    stats = api.stats()
    return {name: getattr(stats, name) for name in names}


def name_of(path):
    return path and path.stem


def test_the_large_trace_is_one_that_gets_a_tight_device():
    assert implied(LARGE_TRACE)[1] > 2 * GIB


@pytest.mark.parametrize("path", [DEMO_TRACE, LARGE_TRACE, *(SHARED or [MISSING])], ids=name_of)
def test_replay_counts_exactly_on_a_tight_device(start, path):
    counters, peak = implied(path)
    daemon = start(int(peak / 0.97) if peak > GIB else 2 * GIB)
    (report,) = daemon.json("replay", path, *["--verify"] * (path == DEMO_TRACE))["replays"]

    counters |= {"active_bytes": 0, "requested_bytes": 0, "num_frees": counters["num_allocs"]}
    assert observed(daemon.api, [*counters, "num_oom"]) == counters | {"num_oom": 0}
    assert report["peak_live_bytes"] == peak
    assert report["peak_reserved_bytes"] == daemon.api.stats().peak_reserved_bytes
    assert daemon.api.leases() == []


@pytest.mark.parametrize("path", [LARGE_TRACE, *SHARED], ids=name_of)
@pytest.mark.large
def test_the_counters_at_the_last_line(start, path):
    """Replay frees what a trace leaves live, so this stops short of that, on the wire."""
    counters, peak = implied(path)
    api = start(peak + GIB).api
    lease = api.lease()
    ids = {}
    lines = (line.split("#")[0].split() for line in path.read_text().splitlines())
    for verb, run in itertools.groupby(filter(None, lines), key=lambda words: words[0]):
        while batch := list(itertools.islice(run, 4096)):
            if verb == "a":
                specs = [{"size_bytes": int(words[2])} for words in batch]
                blocks = api.Allocate(lease_id=lease, specs=specs).allocations
                ids |= {words[1]: block.id for words, block in zip(batch, blocks, strict=True)}
            else:
                api.Free(lease_id=lease, allocation_ids=[ids.pop(words[1]) for words in batch])
    assert observed(api, counters) == counters
