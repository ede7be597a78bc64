"""A cache with 10 million entries, beside one with 1 million."""

from bench.harness.results import Results, interleave
from bench.harness.workers import Stage, need_memory
from support.paths import GIB
from support.processes import status_bytes

FEW, MANY, BATCH, CALLS = 1_000_000, 10_000_000, 128, 500
# That of the keys is in programs/cache_loops.h.
KEY_BYTES = VALUE_BYTES = 64
VERBS = {"find_any": "Look up", "get_any": "Get", "put": "Put"}


def call_us(worker, verb):
    def measure():
        elapsed, successes = worker.ask(verb, CALLS if verb != "put" else CALLS // 10)
        return elapsed / (successes / BATCH) / 1000

    return measure


with Results(__file__) as results, Stage() as stage, results.optional("Ten million entries"):
    # The index may take an eighth of the machine's memory.
    need_memory(21 * GIB)
    measures, memory = {}, {}
    for count in (FEW, MANY):
        daemon = stage.host_daemon("1GiB")
        worker = stage.worker("cache", GPUPOOL_SERVERS=daemon.tcp_address)
        worker.ask("resize", VALUE_BYTES)
        worker.ask("batch", 4000)
        assert worker.ask("put", count // 4000)[1] == count
        assert daemon.api.stats().cache_evictions == 0
        worker.ask("batch", BATCH)
        memory[count] = status_bytes(daemon.process.pid, "VmRSS")
        measures |= {(verb, count): call_us(worker, verb) for verb in VERBS}
    got = interleave(measures, rounds=15)

    for verb, title in VERBS.items():
        results.compare(
            f"{title} {BATCH} keys among {MANY:,} entries",
            *("µs", got[verb, MANY], f"among {FEW:,}", got[verb, FEW], ("<=", 1.5)),
        )
    # The host device's memory is the daemon's too.
    each = (memory[MANY] - memory[FEW]) / (MANY - FEW) - KEY_BYTES - VALUE_BYTES
    results.amount("Daemon memory for each entry, beside its key", "bytes", [each], ("<=", 200))
