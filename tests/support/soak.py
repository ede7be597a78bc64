"""What the scripts of tests/soak share."""

import argparse
import contextlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from support.paths import BUILD, DAEMON
from support.processes import Daemon, environment, wait_until
from support.wire import span

# Or grpcio prints a line whenever a daemon stops.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

IS_SANITIZED = bool(re.search(rb"__[at]san_init", DAEMON.read_bytes()))
LIVE = ("live_leases", "active_bytes", "wrapped_allocs", "wrapped_bytes", "promised_bytes")


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--seed", type=int, default=1)
    return result


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gp-", dir="/tmp") as name:
        yield Path(name)


@contextlib.contextmanager
def serving(*flags: object, **settings: object) -> Iterator[Daemon]:
    """A daemon that must end cleanly."""
    with scratch() as folder:
        daemon = Daemon(folder, flags, settings).start()
        try:
            yield daemon
            assert daemon.process.poll() is None, daemon.log[-4000:]
            daemon.stop()
        except Exception:
            print(f"the daemon's log ends:\n{daemon.log[-4000:]}")
            raise
        finally:
            daemon.kill()


def start_client(
    scenario: str, output: Path, prefix: Sequence[str] = (), **settings: object
) -> subprocess.Popen[bytes]:
    with output.open("w") as file:
        return subprocess.Popen(
            [*prefix, BUILD / "tests/soak_clients", scenario],
            env=environment(**settings),
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=subprocess.STDOUT,
        )


def descriptor_count(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def check_sums(stats: Any) -> None:
    """What holds in every snapshot of a device."""
    assert stats.cache_bytes <= stats.cache_reserved_bytes <= stats.cached_bytes, stats
    for heap in stats.heaps:
        assert heap.requested_bytes <= heap.active_bytes <= heap.peak_active_bytes, stats
        assert heap.active_bytes + heap.cached_bytes == heap.reserved_bytes, stats
        assert heap.num_frees <= heap.num_allocs == heap.pool_hits + heap.pool_misses, stats
        assert heap.largest_block_bytes <= heap.available_bytes <= heap.total_bytes, stats


def empty_cache(api: Any, device: str = "0") -> None:
    """Clears every namespace, and has the cache give up its pages without waiting for them."""
    for name in {entry.name for entry in api.ListNamespaces().namespaces}:
        api.ClearNamespace(name_space=name)
    stats = api.stats(device)
    assert stats.cache_entries == stats.cache_bytes == 0, stats
    if stats.cache_reserved_bytes and stats.reservable_bytes:
        api.ReleaseLease(lease_id=api.lease(device=device, reserve_bytes=stats.reservable_bytes))


def check_empty(api: Any, device: str = "0", timeout: float = 60) -> None:
    """Waits until nothing is live on a device, and checks that every counter says so."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: is_empty(api.stats(device)), timeout=timeout)
    stats = api.stats(device)
    check_sums(stats)
    assert is_empty(stats), stats
    for heap in stats.heaps:
        assert heap.requested_bytes == heap.orphaned_bytes == 0, stats
        assert heap.num_allocs == heap.num_frees, stats
    assert api.allocations(device=device) == api.leases(device=device) == []


def is_empty(stats: Any) -> bool:
    return not any(getattr(stats, name) for name in LIVE) and not any(
        heap.active_bytes for heap in stats.heaps
    )


def audit(daemon: Daemon, idle_descriptors: int) -> None:
    """With every client gone, the daemon holds nothing, and all that it gives out is zero,
    the cache's memory too."""
    api = daemon.api
    check_empty(api)
    assert not api.ListNames().names
    lease = api.lease()
    for heap in api.stats().heaps:
        size = next(h.largest_block_bytes for h in api.stats().heaps if h.heap == heap.heap)
        block = api.allocate(lease, size, heap=heap.heap)
        assert all(piece.data == bytes(len(piece.data)) for piece in api.Read(ranges=[span(block)]))
        api.free(block)
        api.TrimPool()
    api.ReleaseLease(lease_id=lease)
    empty_cache(api)
    api.TrimPool()
    assert not any(heap.reserved_bytes for heap in api.stats().heaps), api.stats()
    # This script's connection has up to three. Keepalives end those that a partition has left.
    wait_until(
        lambda: descriptor_count(daemon.process.pid) <= idle_descriptors + 3,
        f"the daemon to be down to {idle_descriptors + 3} descriptors",
        timeout=120,
    )


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())) or "none"
