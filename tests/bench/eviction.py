"""A refusal that is rehearsed among 200,000 holes, beside one among 2,000."""

import functools
import time

from bench.harness.results import Results, interleave
from bench.harness.workers import Stage
from support.paths import GIB, MIB
from support.wire import out_of_memory

FEW, MANY, BATCH = 2_000, 200_000, 4_000
CREATE = 3


def fragment(api, holes):
    """Leaves the holes and one evictable name. Returns the lease that keeps the holes apart."""
    lease, writer = api.lease(), api.lease()
    specs = [{"size_bytes": 1}] * BATCH
    batches = [api.Allocate(lease_id=lease, specs=specs) for _ in range(2 * holes // BATCH)]
    for batch in batches:
        api.Free(lease_id=lease, allocation_ids=[one.id for one in batch.allocations[::2]])
    api.OpenName(lease_id=writer, name="unused", mode=CREATE)
    block = api.allocate(writer, MIB)
    api.SealName(lease_id=writer, name="unused", allocation_ids=[block.id], evictable=True)
    api.ReleaseLease(lease_id=writer)
    return lease


def refusal_ms(api, lease):
    """The tiny block would fit in any of the holes."""
    began = time.perf_counter()
    with out_of_memory():
        api.Allocate(lease_id=lease, specs=[{"size_bytes": 1}, {"size_bytes": GIB}])
    return 1e3 * (time.perf_counter() - began)


with Results(__file__) as results, Stage() as stage:
    measures = {}
    for count in (FEW, MANY):
        api = stage.host_daemon("1GiB").api
        measures[count] = functools.partial(refusal_ms, api, fragment(api, count))
    got = interleave(measures, rounds=31)
    results.compare(
        f"A refusal among {MANY:,} holes, with a name that could give way",
        *("ms", got[MANY], f"among {FEW:,}", got[FEW], ("<=", 2)),
    )
