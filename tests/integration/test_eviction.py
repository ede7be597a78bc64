"""Names that give way: which go, when, and who is told."""

import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.map_socket import count_as_mapped
from support.paths import MIB
from support.processes import wait_until
from support.trust import as_tenant, token_of, write_config
from support.wire import out_of_memory, refused

CREATE = 3
EVICTED = 3
DEVICE = 256 * MIB
QUOTA = 96 * MIB
TENANTS = {
    "red": {"quota": QUOTA},
    "blue": {},
    "ops": {"role": "admin"},
    "eyes": {"role": "observer"},
}


@pytest.fixture
def daemon(start):
    return start(DEVICE)


@pytest.fixture
def shared(launch, folder):
    config = write_config(folder / "gpupoold.ini", TENANTS)
    flags = ("--config", config, "--metrics", "127.0.0.1:0")
    return launch("--backend", "host", "--host-memory", DEVICE, *flags)


def seal(api, lease, name, size, *, mappable=False, evictable=True, **fields):
    api.OpenName(lease_id=lease, name=name, mode=CREATE)
    block = api.allocate(lease, size, mappable=mappable)
    api.write(block, name.encode())
    api.SealName(
        lease_id=lease, name=name, allocation_ids=[block.id], evictable=evictable, **fields
    )
    return block


def leave(api, name, size, **fields):
    """Publishes a name that nobody holds."""
    lease = api.lease()
    seal(api, lease, name, size, **fields)
    api.ReleaseLease(lease_id=lease)


def names(api):
    return sorted(name.name for name in api.ListNames().names)


def room(api):
    stats = api.stats()
    return [
        stats.available_bytes,
        stats.largest_block_bytes,
        stats.largest_mappable_bytes,
        stats.reservable_bytes,
        stats.allowance_bytes,
    ]


@pytest.mark.parametrize("mappable", [False, True])
def test_old_versions_give_way_the_longest_unused_first(api, mappable):
    for version in range(6):
        leave(api, f"v{version}", 40 * MIB, mappable=mappable)
    reader = api.lease()
    api.OpenName(lease_id=reader, name="v0")
    api.ReleaseLease(lease_id=reader)

    leave(api, "v6", 40 * MIB, mappable=mappable)
    assert names(api) == ["v0", "v2", "v3", "v4", "v5", "v6"]
    block = api.allocate(api.lease(), 80 * MIB)
    assert names(api) == ["v0", "v4", "v5", "v6"]
    assert api.read(block) == bytes(80 * MIB)

    stats = api.stats()
    assert (stats.num_evictions, stats.evicted_bytes, stats.num_oom) == (3, 120 * MIB, 0)
    assert (stats.unheld_bytes, stats.evictable_bytes) == (160 * MIB, 160 * MIB)
    events = api.ListEvents().events
    assert [(event.kind, event.name, event.size_bytes) for event in events] == [
        (EVICTED, name, 40 * MIB) for name in ("v1", "v2", "v3")
    ]
    assert events[-1].message == f"it gave way to an allocation of lease {block.lease_ids[0]}"


@pytest.mark.parametrize("figure", ["reservable", "largest_block", "largest_mappable"])
def test_the_promises_count_evictable_bytes_and_nothing_goes_in_vain(api, figure):
    lease = api.lease()
    leave(api, "firm", 32 * MIB, evictable=False)
    seal(api, lease, "held", 32 * MIB)
    before = room(api)
    leave(api, "pooled", 64 * MIB)
    leave(api, "mappable", 64 * MIB, mappable=True, keep=True)
    assert room(api) == before

    def take(size):
        if figure == "reservable":
            return api.lease(reserve_bytes=size)
        return api.allocate(lease, size, mappable=figure == "largest_mappable")

    promised = getattr(api.stats(), f"{figure}_bytes")
    with out_of_memory():
        take(promised + 2 * MIB)
    assert names(api) == ["firm", "held", "mappable", "pooled"]
    take(promised)
    assert names(api) == ["firm", "held"]


def test_nothing_goes_for_a_batch_that_fails_for_another_reason(api):
    leave(api, "model", 200 * MIB)
    with refused("RESOURCE_EXHAUSTED", "limit", "QUOTA_EXCEEDED"):
        api.allocate(api.lease(limit_bytes=64 * MIB), 128 * MIB)
    with out_of_memory():
        api.Allocate(lease_id=api.lease(), specs=[{"size_bytes": 100 * MIB}] * 3)
    # The bytes would fit, but not as whole granules.
    with out_of_memory():
        api.Allocate(lease_id=api.lease(), specs=[{"size_bytes": 1, "mappable": True}] * 200)
    assert (names(api), api.stats().num_evictions) == (["model"], 0)


def test_a_name_that_is_still_mapped_stays(host):
    api = host.api
    lease = api.lease()
    block = seal(api, lease, "model", 800 * MIB, mappable=True)
    with count_as_mapped(host, api, block):
        api.ReleaseLease(lease_id=lease)
        assert (api.stats().unheld_bytes, api.stats().evictable_bytes) == (800 * MIB, 0)
        with out_of_memory('"model"'):
            api.lease(reserve_bytes=512 * MIB)
        assert host.json("rm", "--unused")["names"] == []
    wait_until(lambda: api.stats().evictable_bytes)
    api.lease(reserve_bytes=512 * MIB)
    assert names(api) == []


def test_a_name_in_a_live_reservation_gives_way_only_to_that(api):
    owner = api.lease(reserve_bytes=192 * MIB)
    api.free(seal(api, owner, "model", 160 * MIB))
    assert api.stats().evictable_bytes == 0
    with out_of_memory():
        api.allocate(api.lease(), 128 * MIB)
    assert names(api) == ["model"]
    api.allocate(owner, 128 * MIB)
    assert names(api) == []


def test_a_quota_evicts_only_its_own_tenants_names(shared):
    red, blue = as_tenant(shared, "red"), as_tenant(shared, "blue")
    leave(blue, "oldest", 32 * MIB)
    leave(red, "old", 32 * MIB)
    leave(red, "new", 32 * MIB)
    leave(red, "firm", 32 * MIB, evictable=False)
    stats = red.stats()
    assert (stats.allowance_bytes, stats.tenants[0].evictable_bytes) == (64 * MIB, 64 * MIB)
    fits = [shared.cli("fit", size, GPUPOOL_TOKEN=token_of("red")) for size in ("64MiB", "66MiB")]
    assert [result.returncode for result in fits] == [0, 1]

    with refused("RESOURCE_EXHAUSTED", '"firm"', "QUOTA_EXCEEDED"):
        red.allocate(red.lease(), 64 * MIB + 1)
    assert names(red) == ["firm", "new", "old"]
    red.allocate(red.lease(), 32 * MIB)
    assert names(red) == ["firm", "new"]
    red.lease(reserve_bytes=32 * MIB)
    assert (names(red), names(blue)) == (["firm"], ["oldest"])
    reasons = [event.reason for event in red.ListEvents().events if event.kind == EVICTED]
    assert reasons == ["QUOTA_EXCEEDED"] * 2


def test_names_show_to_their_tenant_and_admins_and_others_see_bytes(shared):
    red, blue, ops = (as_tenant(shared, tenant) for tenant in ("red", "blue", "ops"))
    leave(blue, "secret-firm", 200 * MIB, evictable=False)
    leave(blue, "secret-soft", 40 * MIB)

    def shown(tenant):
        settings = {"GPUPOOL_TOKEN": token_of(tenant)}
        commands = [["top"], ["events"], ["events", "--json"]]
        return [shared.cli(*words, **settings).stdout for words in commands]

    for api, sees in ((red, False), (blue, True), (ops, True)):
        with pytest.raises(grpc.RpcError) as caught:
            api.allocate(api.lease(), 90 * MIB)
        assert "names that no lease holds take 240MiB" in caught.value.details()
        assert ('"secret-firm"' in caught.value.details()) == sees
    taker = red.lease(labels={"job": "reds-own"})
    red.allocate(taker, 48 * MIB)

    assert all("secret-firm" in text for tenant in ("blue", "ops") for text in shown(tenant))
    assert not any("secret" in text for tenant in ("red", "eyes") for text in shown(tenant))
    assert "unheld names 200MiB, evictable 0B, evictions 1" in shown("eyes")[0]
    assert red.ListEvents().events[0].unheld_bytes == 240 * MIB
    evicted = blue.ListEvents().events[-1]
    assert (evicted.name, evicted.message) == ("secret-soft", "it gave way to another tenant")
    assert str(taker) not in str(blue.ListEvents())

    metrics = shared.http("/metrics")
    assert re.search(r"^gpupool_num_evictions_total\{.*\} 1$", metrics, re.MULTILINE)
    assert "secret" not in metrics


def test_readers_never_lose_a_name_that_they_hold_under_pressure(api):
    def work(worker):
        for turn in range(25):
            name, lease = f"model-{(worker + turn * 3) % 8}", api.lease()
            opened = api.OpenName(lease_id=lease, name=name, mode=CREATE)
            if opened.allocations:
                block = opened.allocations[0]
                block.lease_ids[:] = [lease]
            else:
                block = seal(api, lease, name, 48 * MIB, mappable=turn % 2 == 0)
            assert api.read(block, 0, 8) == name.encode() + b"\0"
            api.ReleaseLease(lease_id=lease)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    stats = api.stats()
    assert stats.num_evictions > 0 and stats.num_oom == 0
    assert stats.active_bytes == stats.evictable_bytes == 48 * MIB * len(names(api))


def test_rm_takes_several_names_and_goes_on_after_a_failure(host):
    for name in "abc":
        leave(host.api, name, MIB)
    result = host.cli("rm", "a", "missing", "c")
    assert (result.returncode, len(result.stdout.splitlines())) == (1, 2)
    assert 'no name "missing"' in result.stderr
    assert names(host.api) == ["b"]
    for words in ([], [""], ["--unused", ""]):
        assert host.cli("rm", *words).returncode == 2
    assert names(host.api) == ["b"]


def test_rm_unused_spares_what_is_in_use_and_other_tenants(shared):
    blue, ops = as_tenant(shared, "blue"), as_tenant(shared, "ops")
    for api in (blue, ops):
        lease = api.lease()
        leave(api, "kept", MIB, keep=True, evictable=False)
        leave(api, "lingering", MIB)
        seal(api, lease, "held", MIB)
        api.OpenName(lease_id=lease, name="draft", mode=CREATE)

    def rm(*words):
        return shared.cli("rm", "--unused", *words, GPUPOOL_TOKEN=token_of("ops"))

    result = rm("held", "draft", "kept")
    assert (result.returncode, result.stderr.count("is in use")) == (1, 2)
    assert rm().stdout.startswith("lingering deleted")
    assert (rm().returncode, len(names(blue))) == (0, 4)
    assert rm("--tenant", "blue").returncode == 0
    assert names(ops) == ["draft", "draft", "held", "held"]


def test_put_can_store_a_file_that_gives_way(host, folder):
    (folder / "in").write_bytes(b"weights")
    host.json("put", folder / "in", "--name", "cache", "--evictable")
    assert "kept,evictable" in host.cli("names").stdout
    host.api.lease(reserve_bytes=1024 * MIB)
    assert re.search(
        r"evicted .*\n  name +cache\n.*\n  why +it gave way to a res", host.cli("events").stdout
    )
