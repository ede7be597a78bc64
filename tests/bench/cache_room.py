"""How much of a device the cache fills with values, and how fast it gives half of it back."""

import random
import time

from bench.harness.results import Results, interleave
from bench.harness.workers import Stage, need_memory
from support.cache import DirectCache, keys_named
from support.direct import Connection
from support.paths import GIB, KIB, MIB
from support.wire import span

DEVICE, PAUSE_US = 8 * GIB, 1000


def measure_held(results, stage):
    daemon, rng, shares = stage.host_daemon(GIB), random.Random(1), []
    with Connection(daemon) as connection:
        cache = DirectCache(connection)
        for batch in range(120):
            keys = keys_named(batch, 16)
            assert all(cache.put(keys, [bytes(int(2 ** rng.uniform(10, 25))) for _ in keys]))
            cache.get(keys_named(rng.randint(max(batch - 20, 0), batch), 4))
            if (stats := daemon.api.stats()).cache_evictions:
                shares.append(100 * stats.cache_bytes / GIB)
    title = "Values held in a full device, of sizes from 1 KiB to 32 MiB"
    results.amount(title, "%", shares, (">=", 95))


def measure_giving_way(results, stage, value_bytes):
    daemon = stage.host_daemon(DEVICE)
    api, bystander = daemon.api, stage.library(daemon)
    writer = stage.worker("cache", GPUPOOL_SERVERS=daemon.address)
    writer.ask("resize", value_bytes)
    writer.ask("batch", 64)

    def timed(act):
        """Its milliseconds, and those of the bystander's longest call meanwhile."""
        bystander.send("probe", PAUSE_US)
        began = time.perf_counter()
        act()
        return 1e3 * (time.perf_counter() - began), max(bystander.interrupt()) / 1e6

    def reserve_and_clear():
        while api.stats().cache_reserved_bytes < DEVICE:
            writer.ask("put", 512 * MIB // (64 * value_bytes))
        leases = []
        reserving = timed(lambda: leases.append(api.lease(reserve_bytes=DEVICE // 2)))
        whole = span(api.allocate(leases[0], DEVICE // 2))
        api.Fill(range=whole, value=1)
        clearing = timed(lambda: api.Fill(range=whole, value=0))
        api.Fill(range=whole, value=1)
        returning = timed(lambda: (api.ReleaseLease(lease_id=leases[0]), api.TrimPool()))
        return *reserving, *clearing, returning[0]

    rounds = interleave({"all": reserve_and_clear}, rounds=5)["all"]
    reserving, waits, clearing, usual_waits, returning = zip(*rounds, strict=True)
    title = f"Reserve half of 8 GiB that is full of values of {value_bytes // KIB:,} KiB"
    results.compare(title, "ms", reserving, "clearing 4 GiB", clearing, ("<=", 2))
    results.compare(title, "ms", reserving, "freeing and trimming 4 GiB", returning)
    title = "The longest call of another client meanwhile"
    results.compare(title, "ms", waits, "during the clearing", usual_waits)


with Results(__file__) as results:
    with Stage() as stage:
        measure_held(results, stage)
    with results.optional("Giving way"):
        need_memory(DEVICE + 2 * GIB)
        for value_bytes in (64 * KIB, MIB):
            with Stage() as stage:
                measure_giving_way(results, stage, value_bytes)
