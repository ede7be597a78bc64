"""Heaps, watches, events and metrics: how one learns what is going on."""

import itertools
import urllib.error

import pytest

from support.paths import DAEMON, GIB, MIB
from support.processes import fake_driver, run, wait_until
from support.wire import HEAPS, out_of_memory, refused

DEVICE, PINNED, WRITE_COMBINED, MANAGED = HEAPS
REFUSED, LEASE_LOST = 1, 2


def test_a_heap_that_the_device_lacks_is_refused(host, fake):
    bare = fake("t4", "--pinned-memory=0", FAKE_CUDA_MODE="no-managed")
    assert [heap.heap for heap in bare.api.stats().heaps] == [DEVICE, WRITE_COMBINED]
    for api in (host.api, bare.api):
        for heap, name in ((PINNED, "pinned"), (MANAGED, "managed")):
            with refused("FAILED_PRECONDITION", f"no {name} heap", "NO_SUCH_HEAP"):
                api.allocate(api.lease(), 1, heap=heap)
            with refused("FAILED_PRECONDITION", f"no {name} heap", "NO_SUCH_HEAP"):
                api.GetPoolLayout(heap=heap)
    for unknown in (5, -1):
        with refused("INVALID_ARGUMENT", f"no heap number {unknown}"):
            api.allocate(api.lease(), 1, heap=unknown)


@pytest.mark.parametrize(
    ("call", "affected"),
    [
        ("cuMemCreate", {DEVICE}),
        ("cuMemHostAlloc", {PINNED, WRITE_COMBINED}),
        ("write-combined", {WRITE_COMBINED}),
        ("cuMemAllocManaged", {MANAGED}),
    ],
)
def test_each_heap_is_that_kind_of_memory_to_the_driver(fake, folder, call, affected):
    api = fake("t4", FAKE_CUDA_FAULTS=f"{call}:@{folder}/fail:2").api
    (folder / "fail").touch()
    for heap in (DEVICE, PINNED, WRITE_COMBINED, MANAGED):
        api.start(
            "Allocate", {"lease_id": api.lease(), "specs": [{"size_bytes": 1, "heap": heap}]}
        ).exception()
    assert {heap.heap for heap in api.stats().heaps if heap.num_oom} == affected


def test_managed_memory_takes_the_device_heaps_cache(launch):
    # With a quirk, managed memory takes nothing from the GPU.
    api = launch(**fake_driver("t4:2GiB") | {"FAKE_CUDA_MODE": ""}).api
    lease, size = api.lease(), api.stats().largest_block_bytes
    api.free(api.allocate(lease, size))
    api.allocate(lease, 512 * MIB, heap=MANAGED)
    assert api.stats().largest_block_bytes == size - 512 * MIB


def test_a_batch_over_several_heaps_is_all_or_none(fake):
    api = fake("t4").api
    specs = [{"size_bytes": MIB}, {"size_bytes": 2 * GIB, "heap": PINNED}]
    with out_of_memory("2GiB for 2 blocks on the pinned heap"):
        api.Allocate(lease_id=api.lease(), specs=specs)
    assert [(h.reserved_bytes, h.num_oom) for h in api.stats().heaps[:2]] == [(0, 0), (0, 1)]


def test_an_array_must_have_whole_elements(host):
    api = host.api
    block = api.allocate(api.lease(), 12, element_type="float", element_size=4)
    for item in (block, *api.allocations()):
        assert (item.id, item.element_type, item.element_size) == (block.id, "float", 4)
    assert len(api.allocations()) == 1
    with refused("INVALID_ARGUMENT", "whole number"):
        api.allocate(api.lease(), 13, element_size=4)


def test_hits_and_misses(api):
    lease = api.lease()
    api.free(api.allocate(lease, 16 * MIB))
    api.allocate(lease, 4 * MIB)
    api.allocate(lease, 12 * MIB)
    assert (api.stats().pool_hits, api.stats().pool_misses) == (2, 1)


def test_a_refusal_says_who_holds_the_memory(api):
    sizes = {"small": 10, "huge": 500, "large": 300, "medium": 100}
    leases = {job: api.lease(labels={"job": job}) for job in sizes}
    for job, size in sizes.items():
        api.allocate(leases[job], size * MIB)
    asker = api.lease(labels={"job": "late"})
    with out_of_memory("cannot allocate 200MiB on the device heap of device 0: 114MiB of "):
        api.allocate(asker, 200 * MIB)
    api.ReleaseLease(lease_id=leases["huge"])

    (event,) = api.ListEvents().events
    assert (
        f"largest block is 112MiB; lease {leases['huge']} (job=huge) holds 500MiB" in event.message
    )
    assert (event.kind, event.reason, event.size_bytes) == (REFUSED, "OUT_OF_MEMORY", 200 * MIB)
    assert (event.lease_id, dict(event.labels)) == (asker, {"job": "late"})
    assert [(h.lease_id, h.labels["job"], h.active_bytes) for h in event.holders] == [
        (leases[job], job, sizes[job] * MIB) for job in ("huge", "large", "medium")
    ]


def test_the_longest_labels_leave_an_error_whole(host):
    api = host.api
    for _ in range(3):
        api.allocate(api.lease(labels={f"{i:x}\x1b" + "€" * 80: "€" * 85 for i in range(16)}), MIB)
    call = api.start("Allocate", {"lease_id": api.lease(), "specs": [{"size_bytes": GIB}]})
    assert call.exception().details().count("holds 1MiB") == 3 and call.details().isprintable()


def test_an_expiry_is_an_event_and_a_release_is_not(host):
    api = host.api
    api.ReleaseLease(lease_id=api.lease())
    lease = api.lease(2, labels={"job": "gone"})
    api.allocate(lease, MIB)
    (event,) = wait_until(lambda: api.ListEvents().events)
    assert (event.kind, event.lease_id, event.size_bytes) == (LEASE_LOST, lease, MIB)
    assert event.labels["job"] == "gone" and "TTL of 2s" in event.message
    assert api.stats().leases_expired == 1


def test_the_history_is_bounded(fake):
    api = fake("t4:2GiB,t4:2GiB").api
    leases = [api.lease(device="0"), api.lease(device="1")]
    for lease, size in [
        *((leases[0], 2 * GIB + i * 256) for i in range(600)),
        (leases[1], 3 * GIB),
    ]:
        with out_of_memory():
            api.allocate(lease, size)
    sizes = [e.size_bytes for page in api.pages("ListEvents", page_size=100) for e in page.events]
    assert sizes == [*(2 * GIB + i * 256 for i in range(88, 600)), 3 * GIB]


def test_a_watch_gives_each_device_now_and_then_on_change(fake):
    daemon = fake("t4,t4")
    api = daemon.api
    watch = (message.stats for message in api.WatchMemoryStats())
    assert [next(watch).index, next(watch).index] == [0, 1]
    api.allocate(api.lease(device="1"), MIB)
    for stats in watch:
        assert stats.index == 1
        if stats.active_bytes == MIB:
            break
    daemon.process.terminate()
    with refused("UNAVAILABLE", reason="SHUTTING_DOWN"):
        next(watch)


def test_a_watch_merges_the_changes_within_its_interval(host):
    api = host.api
    lease = api.lease()
    watch = api.WatchMemoryStats(min_interval={"seconds": 1})
    seen = [next(watch).stats]
    for _ in range(100):
        api.allocate(lease, 1)
    while seen[-1].num_allocs < 100:
        seen.append(next(watch).stats)
    times = [stats.sampled_at.ToMilliseconds() for stats in seen]
    assert all(later - earlier >= 990 for earlier, later in itertools.pairwise(times))
    with refused("INVALID_ARGUMENT", "min_interval"):
        next(api.WatchMemoryStats(min_interval={"seconds": -1}))


def test_metrics_and_probes(fake, folder):
    daemon = fake(
        "t4", "--metrics=127.0.0.1:0", FAKE_CUDA_FAULTS=f"cuMemGetInfo_v2:@{folder}/x:700"
    )
    api = daemon.api
    lease = api.lease(labels={"job": "private"})
    api.allocate(lease, 1, label="private")
    with out_of_memory():
        api.allocate(lease, 100 * GIB)
    text = daemon.http("/metrics")
    assert 'gpupool_rpc_duration_seconds_count{method="Allocate"} 2\n' in text
    assert 'gpupool_rpc_errors_total{method="Allocate",reason="OUT_OF_MEMORY"} 1\n' in text
    assert "private" not in text and str(lease) not in text
    assert daemon.http("/healthz") == daemon.http("/readyz") == "serving\n"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        daemon.http("/")
    second = run(
        DAEMON, "--backend=host", "--listen", folder / "s", "--metrics", daemon.http_address
    )
    assert second.returncode == 1 and "already in use" in second.stderr

    (folder / "x").touch()
    wait_until(lambda: daemon.metrics()["gpupool_device_up", None] == 0)
    for path in ("/healthz", "/readyz"):
        with pytest.raises(urllib.error.HTTPError, match="503"):
            daemon.http(path)
    assert api.ListEvents().events[-1].reason == "DEVICE_FAILED"
