"""The cache over loopback TCP, full and evicting, beside Valkey and Mooncake's store."""

from bench.harness import peers
from bench.harness.measures import size_name
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage
from support.paths import GIB, KIB, MIB

CAPACITY, ROUND_BYTES = GIB, 256 * MIB
# For each size of value, the keys in a batch.
BATCHES = {64 * KIB: 128, MIB: 32, 32 * MIB: 4}
TARGETS = {"Valkey": (">=", 1.2), "Mooncake": (">=", 2)}
LOOKUP_ENTRIES, LOOKUP_BATCH = 131_072, 128


def per_ns(worker, verb, count):
    """Only what was stored or found counts."""
    elapsed, successes = worker.ask(verb, count)
    return successes / elapsed


def measure_lookups(results, ours, name, valkey):
    workers = {"gpupool": ours, name: valkey}
    for worker in workers.values():
        worker.ask("resize", 100)
        worker.ask("batch", LOOKUP_BATCH)
        assert worker.ask("put", LOOKUP_ENTRIES // LOOKUP_BATCH)[1] == LOOKUP_ENTRIES
    got = interleave(
        {key: lambda w=each: 1e3 * per_ns(w, "find_any", 2000) for key, each in workers.items()},
        rounds=15,
    )
    title = f"Lookups in batches of {LOOKUP_BATCH}"
    results.compare(title, "million keys/s", got["gpupool"], name, got[name], (">=", 2))


def measure_values(results, ours, theirs, size):
    workers = {"gpupool": ours} | theirs
    batches = ROUND_BYTES // (size * BATCHES[size])
    for worker in workers.values():
        worker.ask("resize", size)
        worker.ask("batch", BATCHES[size])
        worker.ask("put", batches * 5 * CAPACITY // (4 * ROUND_BYTES))

    def put_and_get(worker):
        return lambda: [size * per_ns(worker, verb, batches) for verb in ("put", "get")]

    got = interleave({key: put_and_get(each) for key, each in workers.items()}, rounds=11)
    for index, verb in enumerate(("Put", "Get")):
        rates = {key: [pair[index] for pair in pairs] for key, pairs in got.items()}
        for name in theirs:
            title = f"{verb} {BATCHES[size]} values of {size_name(size)}"
            target = TARGETS[name.split()[0]]
            results.compare(title, "GB/s", rates["gpupool"], name, rates[name], target)


with Results(__file__) as results, Stage() as stage:
    kinds = (peers.Valkey, peers.Mooncake)
    theirs = peers.gather(results, stage, kinds, lambda peer: peer.start_cache(CAPACITY))
    ours = stage.worker("cache", GPUPOOL_SERVERS=stage.host_daemon(CAPACITY).tcp_address)
    for name, worker in theirs.items():
        if name.startswith("Valkey"):
            measure_lookups(results, ours, name, worker)
    for size in BATCHES:
        measure_values(results, ours, theirs, size)
