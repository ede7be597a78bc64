"""Reservations, child leases and limits."""

import random

import pytest

from support.paths import GIB, MIB
from support.processes import run_scenario, wait_until
from support.wire import lease_lost, out_of_memory, refused, span


def fill_the_rest(api):
    lease = api.lease()
    while size := api.stats().largest_block_bytes:
        api.allocate(lease, size)
    return lease


def test_a_reservation_is_kept_from_everyone_else_and_out_of_the_cache(api):
    api.free(api.allocate(api.lease(), GIB))
    lease = api.AcquireLease(reserve_bytes=400 * MIB - 1, ttl={"seconds": 600}).lease
    stats = api.stats()
    assert (lease.reserve_bytes, stats.promised_bytes) == (400 * MIB, 400 * MIB)
    assert stats.available_bytes == stats.reservable_bytes == 624 * MIB >= stats.cached_bytes
    with out_of_memory("624MiB of"):
        api.lease(reserve_bytes=626 * MIB)
    fill_the_rest(api)
    for mappable in (False, True, False):
        api.free(api.allocate(lease.id, 400 * MIB, mappable=mappable))
    assert (api.stats().available_bytes, api.stats().num_oom) == (0, 1)
    api.ReleaseLease(lease_id=lease.id)
    assert (api.stats().reservable_bytes, api.stats().promised_bytes) == (400 * MIB, 0)
    api.allocate(api.lease(), 400 * MIB)


@pytest.mark.parametrize("seed", range(2))
def test_many_blocks_fit_a_reservation_on_a_full_device(api, seed):
    rng, lease, left = random.Random(seed), api.lease(reserve_bytes=256 * MIB), 240 * MIB
    fill_the_rest(api)
    while left:
        size = min(left, 256 * rng.randrange(1, 1 << rng.randrange(1, 17)))
        mappable = size >= 2 * MIB and rng.random() < 0.2
        size -= size % (2 * MIB) if mappable else 0
        left -= api.allocate(lease, size, mappable=mappable).active_bytes
    drawn = next(found.drawn_bytes for found in api.leases() if found.id == lease)
    assert api.stats().promised_bytes == 256 * MIB - drawn


def test_only_whole_free_granules_are_reserved(api):
    lease = api.lease()
    blocks = api.Allocate(lease_id=lease, specs=[{"size_bytes": MIB}] * 1024).allocations
    api.Free(lease_id=lease, allocation_ids=[block.id for block in blocks[::2]])
    assert (api.stats().available_bytes, api.stats().reservable_bytes) == (512 * MIB, 0)
    with out_of_memory("0B of"):
        api.lease(reserve_bytes=1)


def test_what_does_not_fit_the_reservation_comes_from_the_shared_pool(api):
    lease = api.lease(reserve_bytes=64 * MIB)
    for size, promised in [(100, 64), (48, 16), (32, 16), (16, 0)]:
        api.allocate(lease, size * MIB)
        assert api.stats().promised_bytes == promised * MIB
    assert api.stats().tenants[0].used_bytes == api.stats().active_bytes == 196 * MIB
    pages = list(api.pages("GetPoolLayout", page_size=3))
    assert sum(e.size_bytes for page in pages for e in page.extents) == api.stats().reserved_bytes
    assert len([block for page in pages for block in page.blocks]) == 4


def test_a_block_that_outlives_the_reservation_keeps_only_its_extents(api):
    lease, heir = api.lease(reserve_bytes=512 * MIB), api.lease()
    kept, dirty = api.allocate(lease, 8 * MIB), api.allocate(lease, 256 * MIB)
    api.write(kept, b"kept")
    api.Fill(range=span(dirty, 0, 8 * MIB), value=0xAB)
    (kept,) = api.Hold(lease_id=heir, allocation_ids=[kept.id]).allocations
    api.ReleaseLease(lease_id=lease)
    assert api.stats().tenants[0].used_bytes == 8 * MIB
    assert api.read(api.allocate(heir, GIB - 8 * MIB), 0, 8 * MIB) == bytes(8 * MIB)
    assert api.read(kept, 0, 4) == b"kept"
    api.ReleaseLease(lease_id=heir)
    api.TrimPool()
    assert api.stats().reserved_bytes == 0


def test_children_draw_on_their_parent_and_end_with_it(api):
    parent = api.lease(reserve_bytes=64 * MIB)
    crashed, sibling = api.lease(1, parent_lease_id=parent), api.lease(parent_lease_id=parent)
    api.allocate(crashed, 32 * MIB)
    api.write(block := api.allocate(sibling, 32 * MIB), b"stays")
    assert (api.stats().promised_bytes, api.stats().available_bytes) == (0, GIB - 64 * MIB)
    fill_the_rest(api)
    wait_until(lambda: api.stats().leases_expired)
    api.allocate(sibling, 32 * MIB)
    assert api.read(block, 0, 5) == b"stays"
    api.ReleaseLease(lease_id=parent)
    assert api.RenewLeases(lease_ids=[sibling]).lost_lease_ids == [sibling]
    assert "its parent" in api.ListEvents().events[-1].message
    with lease_lost():
        api.lease(parent_lease_id=parent)


def test_a_limit_covers_a_lease_and_its_children(host):
    api = host.api
    parent = api.lease(limit_bytes=3 * MIB)
    child = api.lease(parent_lease_id=parent)
    api.allocate(parent, MIB)
    api.allocate(child, 1, mappable=True)
    with refused("RESOURCE_EXHAUSTED", f"limit of lease {parent}: it holds 3MiB", "QUOTA_EXCEEDED"):
        api.allocate(child, 1)
    api.ReleaseLease(lease_id=child)
    api.allocate(parent, 2 * MIB)
    assert (api.stats().num_quota_refusals, api.stats().num_oom) == (1, 0)


def test_a_repeated_request_reserves_once(host):
    calls = [
        host.api.start("AcquireLease", {"reserve_bytes": GIB, "request_id": "r"}) for _ in "ab"
    ]
    assert len({call.result().lease.id for call in calls}) == 1
    with refused("INVALID_ARGUMENT", "other arguments"):
        host.api.AcquireLease(reserve_bytes=MIB, request_id="r")


def test_nonsense_is_refused(fake):
    api = fake("t4,t4").api
    parent = api.lease(device="0")
    for fields, words in [
        ({"device": "0", "external": True}, "needs reserve_bytes"),
        ({"device": "0", "reserve_bytes": 2**64 - 1}, "overflow"),
        ({"parent_lease_id": parent, "reserve_bytes": 1}, "cannot have its own"),
        ({"parent_lease_id": parent, "device": "1"}, "not a lease on device 1"),
        ({"parent_lease_id": api.lease(parent_lease_id=parent)}, "is a child"),
    ]:
        with refused("INVALID_ARGUMENT", words):
            api.lease(**fields)
    with out_of_memory():
        api.lease(device="0", reserve_bytes=2**62)


def test_the_library_takes_its_parents_from_the_environment(fake):
    daemon = fake("t4,t4")
    parent = daemon.api.lease(device="1", reserve_bytes=8 * MIB)

    def end_the_parent(*_):
        assert daemon.api.stats("1").promised_bytes == 0
        daemon.api.ReleaseLease(lease_id=parent)

    run_scenario(
        "leases_come_under_the_parents_of_the_environment",
        daemon,
        {"end_the_parent": end_the_parent},
        GPUPOOL_LEASES=f" 5@unix:/elsewhere, {parent}@{daemon.address}",
    )
