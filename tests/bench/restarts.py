"""What a vault costs a daemon at work, and how long a client waits for one that was killed."""

import statistics
import time

from bench.harness.measures import WAYS, latency, size_name
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage
from support.paths import KIB, MIB

# For each number of allocations, the most seconds that a call may wait.
GAPS = {10_000: 0.5, 1_000_000: 3}
PAUSE_US, SPELL_SECONDS, REPLACED = 1000, 0.3, 1_000_000
OVERHEAD = ("<=", 1.1)


def kept_daemon(stage, vault):
    daemon = stage.host_daemon("8GiB", *vault.flags, "--metrics", "localhost:0")
    daemon.command[daemon.command.index("127.0.0.1:0")] = daemon.tcp_address
    return daemon


def longest_wait(daemon, client):
    """Of a client that allocates and frees without a stop, in seconds."""
    client.send("churn", PAUSE_US)
    time.sleep(SPELL_SECONDS)
    daemon.kill()
    daemon.start().api.channel.close()
    time.sleep(SPELL_SECONDS)
    return max(client.interrupt()) / 1e9


def journal_ratio(daemon, vault):
    """By the file's own pages, once the daemon has had the time to give some back."""
    time.sleep(1)
    live_bytes = daemon.metrics()["gpupool_journal_live_bytes", None]
    return vault.journals()[0].stat().st_blocks * 512 / live_bytes


def measure_restarts(results, count):
    with Stage() as stage:
        daemon = kept_daemon(stage, vault := stage.vault())
        client = stage.library(daemon)
        client.ask("populate", count)
        client.ask("replace_any", REPLACED)
        title = f"The journal's size over its live records', with {count:,} allocations"
        results.amount(title, "x", [journal_ratio(daemon, vault)], ("<=", 3))
        waits = interleave({"wait": lambda: longest_wait(daemon, client)}, rounds=5)["wait"]
        title = f"The longest wait of a call, with {count:,} allocations"
        results.amount(title, "s", waits, ("<=", GAPS[count]))


def measure_overhead(results, place):
    with Stage() as stage:
        daemons = {"kept": kept_daemon(stage, stage.vault()), "plain": stage.host_daemon("8GiB")}
        workers = {
            name: stage.library(daemon)
            if place == "over TCP"
            else stage.library(daemon, GPUPOOL_SERVERS=daemon.address)
            for name, daemon in daemons.items()
        }

        def compare(title, target, *arguments, **options):
            measures = {
                name: latency(each, *arguments, **options) for name, each in workers.items()
            }
            got = interleave(measures, rounds=21)
            results.compare(
                f"{title}, {place}", "µs", got["kept"], "no vault", got["plain"], target
            )

        compare("Allocate and free", OVERHEAD, "allocate_and_free", average=statistics.mean)
        for worker in workers.values():
            worker.ask("prepare", 64 * MIB)
        for size in (4 * KIB, 64 * MIB):
            for way in WAYS:
                compare(f"{way.capitalize()} {size_name(size)}", OVERHEAD, way, size)
        compare("Write 64 MiB of fresh memory", None, "write_fresh", 64 * MIB)


with Results(__file__) as results:
    for place in ("over TCP", "on one host"):
        measure_overhead(results, place)
    for count in GAPS:
        measure_restarts(results, count)
