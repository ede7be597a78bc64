"""Allocate, Free and ListAllocations, and what the pool promises."""

import random

import pytest

from support.paths import GIB, MIB
from support.processes import wait_until
from support.wire import about, lease_lost, out_of_memory, refused, span


def test_bad_allocations_are_refused_and_count_nothing(api):
    lease = api.lease()
    good = {"size_bytes": 1}
    cases = [
        ([], "no specs"),
        ([good, {"size_bytes": 0}], "must not be zero"),
        ([{"size_bytes": 2**64 - 1}], "overflow"),
        ([{"size_bytes": 1, "alignment": 3}], "power of two"),
        ([{"size_bytes": 1, "alignment": 4 * MIB}], "power of two"),
        ([{"size_bytes": 1, "label": "x" * 257}], "257 bytes"),
        ([good] * 4097, "4097 specs"),
    ]
    for specs, words in cases:
        with refused("INVALID_ARGUMENT", words):
            api.Allocate(lease_id=lease, specs=specs)
    with lease_lost():
        api.allocate(0, 1)
    stats = api.stats()
    assert (stats.num_allocs, stats.num_oom, stats.reserved_bytes) == (0, 0, 0)


@pytest.mark.parametrize("sizes", [[GIB + 1], [2**62] * 4, [GIB // 2, GIB // 2, 1]])
def test_a_batch_is_all_or_none(api, sizes):
    with out_of_memory(": 1GiB of"):
        api.Allocate(lease_id=api.lease(), specs=[{"size_bytes": size} for size in sizes])
    stats = api.stats()
    assert (stats.num_allocs, stats.num_oom, stats.largest_block_bytes) == (0, 1, GIB)


def test_free_ignores_what_the_lease_does_not_hold(api):
    mine, theirs = api.allocate(api.lease(), 1), api.allocate(api.lease(), 1)
    api.Free(lease_id=mine.lease_ids[0], allocation_ids=[theirs.id, 5, mine.id, mine.id])
    assert [block.id for block in api.allocations()] == [theirs.id]
    assert api.stats().num_frees == 1


@pytest.mark.parametrize("ending", ["free", "release", "expire"])
def test_the_next_owner_reads_only_zeros(start, ending):
    api = start(64 * MIB).api
    first = api.lease()
    source = api.allocate(first, 16 * MIB)
    lease = api.lease(3 if ending == "expire" else 600)
    blocks = api.Allocate(lease_id=lease, specs=[{"size_bytes": 16 * MIB - 7}] * 3).allocations
    api.Fill(range=span(source), value=0xAB)
    api.Fill(range=span(blocks[0]), value=0xAB)
    api.Copy(source=span(source, 7), target=span(blocks[1]))
    scattered = [span(blocks[2], at, 3) for at in range(1, 16 * MIB - 10, 99_991)]
    api.Write([{"ranges": scattered, "data": b"\xab" * 3 * len(scattered)}])

    api.ReleaseLease(lease_id=first)
    if ending == "free":
        api.Free(lease_id=lease, allocation_ids=[block.id for block in blocks])
    elif ending == "release":
        api.ReleaseLease(lease_id=lease)
    wait_until(lambda: api.stats().active_bytes == 0)
    assert api.read(api.allocate(api.lease(), 64 * MIB)).count(0) == 64 * MIB


def test_scattered_free_memory_serves_one_large_block(api):
    lease = api.lease()
    blocks = [api.allocate(lease, 64 * MIB) for _ in range(16)]
    for number, block in enumerate(blocks):
        api.write(block, bytes([number + 1]) * 100, 64 * MIB - 100)
    for block in blocks[::2]:
        api.free(block)
    assert api.stats().largest_block_bytes == 512 * MIB
    large = api.allocate(lease, 256 * MIB)
    assert api.read(large, 64 * MIB - 100, 200) == bytes(200)
    for number in range(1, 16, 2):
        assert api.read(blocks[number], 64 * MIB - 100) == bytes([number + 1]) * 100


def test_the_last_bytes_of_a_full_device_can_be_had(start):
    api = start(8 * MIB).api
    lease = api.lease()
    api.allocate(lease, 8 * MIB - 512)
    assert api.stats().largest_block_bytes == 512
    api.allocate(lease, 512)
    with out_of_memory("0B of"):
        api.allocate(lease, 1)


@pytest.mark.parametrize(("size", "alignment"), [(256, 2 * MIB), (2048, 4096)])
def test_an_aligned_block_is_found_among_many_misaligned_holes(host, size, alignment):
    api = host.api
    lease = api.lease()
    blocks = api.Allocate(lease_id=lease, specs=[{"size_bytes": 2048}] * 1024).allocations
    api.Free(lease_id=lease, allocation_ids=[block.id for block in blocks[1:-1:2]])
    aligned = api.allocate(lease, size, alignment=alignment)
    layout = [block for page in api.pages("GetPoolLayout") for block in page.blocks]
    assert [b.offset % alignment for b in layout if b.allocation_id == aligned.id] == [0]


def test_idle_cache_goes_back_to_the_driver(start):
    api = start(GIB, "--idle-trim", "500ms").api
    lease = api.lease()
    free = api.stats().device_free_bytes
    kept = api.allocate(lease, 8 * MIB)
    api.write(kept, b"kept")
    api.free(api.allocate(lease, 200 * MIB))
    wait_until(lambda: api.stats().reserved_bytes == 8 * MIB)
    wait_until(lambda: api.stats().device_free_bytes == about(free - 8 * MIB))
    assert api.read(kept, 0, 4) == b"kept"


def test_allocations_are_listed_by_pages(api):
    leases = [api.lease(), api.lease()]
    specs = [{"size_bytes": 1, "label": "x" * 256}] * 4096
    ids = [[b.id for b in api.Allocate(lease_id=i, specs=specs).allocations] for i in leases]
    assert [block.id for block in api.allocations(page_size=10**6)] == sorted(ids[0] + ids[1])
    assert [block.id for block in api.allocations(lease_id=leases[1])] == sorted(ids[1])
    api.ReleaseLease(lease_id=leases[1])
    assert [block.id for block in api.allocations()] == sorted(ids[0])
    with lease_lost():
        api.allocations(lease_id=leases[1])


def test_a_random_workload_keeps_its_bytes_and_counts(start):
    api = start(96 * MIB).api
    lease = api.lease()
    rng = random.Random(1)
    live = []
    for _ in range(400):
        size = rng.randrange(1, 1 << rng.randrange(8, 26))
        if size <= api.stats().largest_block_bytes and rng.random() < 0.6:
            block = api.allocate(lease, size)
            data = rng.randbytes(min(size, 5000))
            offset = rng.randrange(size - len(data) + 1)
            assert api.read(block, offset, len(data)) == bytes(len(data))
            api.write(block, data, offset)
            live.append((block, offset, data))
        elif live:
            block, offset, data = live.pop(rng.randrange(len(live)))
            assert api.read(block, offset, len(data)) == data
            api.free(block)
        stats = api.stats()
        assert stats.requested_bytes == sum(block.size_bytes for block, _, _ in live)
        assert stats.active_bytes == sum(-(-block.size_bytes // 256) * 256 for block, _, _ in live)
    assert api.stats().num_oom == 0


def test_a_brief_answer_has_only_the_ids_and_so_has_its_repeat(api):
    specs = [{"size_bytes": size} for size in (1, 2, 3)]
    request = {"lease_id": api.lease(), "specs": specs, "request_id": "r", "brief": True}
    answer = api.Allocate(**request)
    sizes = {block.id: block.size_bytes for block in api.allocations()}
    assert [sizes[id_] for id_ in answer.allocation_ids] == [1, 2, 3] and not answer.allocations
    assert api.Allocate(**request) == answer
