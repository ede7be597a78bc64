"""A vault keeps a GPU whose granules outnumber the daemon's descriptors."""

import random
import signal

import grpc
import pytest

from support.cache import StockCache
from support.paths import DAEMON, MIB
from support.processes import run
from support.vault import await_whole
from support.wire import refused

SMALL_GPU = ("--simulate=t4", "--device-memory=1GiB", "--pinned-memory=0", "--require-keeping")
FEW_DESCRIPTORS = ("prlimit", "--nofile=768")  # Enough for 192 extents, of which 85 may be small.
CREATE = 3


def use_up_small_extents(api, lease):
    """Gives the blocks of 1 MiB that it took before the first large extent."""
    blocks = []
    while True:
        before = api.stats().reserved_bytes
        block = api.allocate(lease, MIB)
        if api.stats().reserved_bytes - before == 8 * MIB:
            api.free(block)
            api.TrimPool()
            return blocks
        blocks.append(block)


def lacks_small_extents():
    return refused("RESOURCE_EXHAUSTED", "only in small extents", "LIMIT_EXCEEDED")


@pytest.fixture
def scarce(launch, vault):
    return launch(*SMALL_GPU, *vault.flags, prefix=FEW_DESCRIPTORS)


def test_a_full_gpu_is_kept_with_fewer_descriptors_than_granules(scarce):
    assert "only 16% of the GPUs' memory may be in small extents" in scarce.log
    api, lease = scarce.api, scarce.api.lease()
    blocks = use_up_small_extents(api, lease)
    assert len(blocks) == 170
    blocks += [api.allocate(lease, 840 * MIB), *(api.allocate(lease, MIB) for _ in range(8))]
    with lacks_small_extents():
        api.allocate(lease, MIB)
    for block in blocks:
        api.write(block, b"%d" % block.id)
    await_whole(scarce)

    api = scarce.restart(signal.SIGTERM).api
    assert all(api.read(block, 0, 8) == (b"%d" % block.id)[:8] for block in blocks)
    with lacks_small_extents():
        api.allocate(lease, MIB)
    api.ReleaseLease(lease_id=lease)
    api.TrimPool()
    assert len(use_up_small_extents(api, api.lease())) == 170


def test_a_reservation_does_without_the_small_extents_that_others_have_taken(scarce):
    api = scarce.api
    use_up_small_extents(api, api.lease())
    lease = api.lease(reserve_bytes=848 * MIB)
    for size in (MIB, 3 * MIB, 833 * MIB):
        api.allocate(lease, size)
    assert api.stats().promised_bytes == 0


def test_no_name_is_evicted_for_a_block_that_would_lack_a_small_extent(scarce):
    api, lease = scarce.api, scarce.api.lease()
    use_up_small_extents(api, lease)
    api.allocate(lease, 840 * MIB)
    writer = api.lease()
    api.OpenName(lease_id=writer, name="model", mode=CREATE)
    block = api.allocate(writer, 14 * MIB, mappable=True)
    api.SealName(lease_id=writer, name="model", allocation_ids=[block.id], evictable=True)
    api.ReleaseLease(lease_id=writer)
    with refused("RESOURCE_EXHAUSTED", reason="OUT_OF_MEMORY"):
        api.allocate(lease, 10 * MIB)
    assert len(api.ListNames().names) == 1
    api.allocate(lease, MIB)
    assert len(api.ListNames().names) == 0


def test_random_blocks_on_large_extents_keep_their_bytes_through_kills(scarce):
    api, rng, live, refusal_count = scarce.api, random.Random(1), [], 0
    use_up_small_extents(api, api.lease())
    leases = [api.lease(), api.lease(reserve_bytes=202 * MIB)]
    for step in range(1, 601):
        if live and rng.random() < 0.4:
            api.free(live.pop(rng.randrange(len(live)))[0])
            continue
        size = rng.randrange(8, rng.choice([MIB, 8 * MIB, 120 * MIB]))
        try:
            block = api.allocate(rng.choice(leases), size)
        except grpc.RpcError as error:
            assert error.code().name == "RESOURCE_EXHAUSTED" and "driver" not in error.details()
            refusal_count += 1
            continue
        assert api.read(block, size - 8, 8) == bytes(8)
        api.write(block, mark := rng.randbytes(8), size - 8)
        live.append((block, size - 8, mark))
        if step % 50 == 0:
            api = scarce.restart().api
            assert all(api.read(block, offset, 8) == mark for block, offset, mark in live)
    assert refusal_count > 0 and "restored" in scarce.log


def test_the_cache_leaves_scarce_small_extents_to_jobs(scarce):
    api = scarce.api
    for block in use_up_small_extents(api, lease := api.lease()):
        api.free(block)
    cache = StockCache(api)
    keys = cache.fill("k", 64, MIB)
    assert cache.held(keys, MIB) == keys
    assert len(use_up_small_extents(api, lease)) == 170


def test_more_small_extents_than_a_lower_limit_allows_are_not_given_up(launch, vault):
    daemon = launch(*SMALL_GPU, *vault.flags)
    lease = daemon.api.lease()
    for _ in range(200):
        daemon.api.allocate(lease, MIB)
    daemon.kill()
    result = run(*FEW_DESCRIPTORS, *daemon.command, **daemon.settings)
    assert result.returncode == 2 and "The vault is untouched" in result.stderr
    assert "ulimit -n" in result.stderr
    assert len(daemon.start().api.allocations()) == 200


def test_a_refusal_names_a_limit_that_is_enough_for_all_gpus(launch, vault, folder):
    flags = ("--simulate=t4,t4,t4,t4", *SMALL_GPU[1:], *vault.flags)
    result = run(*FEW_DESCRIPTORS, DAEMON, "--listen", f"unix:{folder}/sock", *flags)
    assert result.returncode == 2 and "would have to be at least 2728" in result.stderr
    await_whole(launch(*flags, prefix=("prlimit", "--nofile=2728")))
