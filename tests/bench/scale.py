"""A daemon with 1,000,000 live allocations, beside one with 100,000."""

from bench.harness.results import Results, interleave, median_us
from bench.harness.workers import Stage
from support.processes import status_bytes

FEW, MANY, CALLS = 100_000, 1_000_000, 500
VERBS = {"call": "memory_stats", "replace_any": "Free and allocate", "read_any": "A small read"}

with Results(__file__) as results, Stage() as stage:
    measures, memory = {}, {}
    for count in (FEW, MANY):
        daemon = stage.host_daemon("8GiB")
        client = stage.library(daemon)
        client.ask("populate", count)
        # Before any block is touched, so that it holds none of the device's own pages.
        memory[count] = status_bytes(daemon.process.pid, "VmRSS")
        measures |= {(verb, count): median_us(client, verb, CALLS) for verb in VERBS}
    got = interleave(measures, rounds=15)

    for verb, title in VERBS.items():
        results.compare(
            f"{title} among {MANY:,} allocations",
            *("µs", got[verb, MANY], f"among {FEW:,}", got[verb, FEW], ("<=", 1.5)),
        )
    each = (memory[MANY] - memory[FEW]) / (MANY - FEW)
    results.amount("Daemon memory for each allocation", "bytes", [each], ("<=", 320))
