"""A vault keeps a GPU whose granules outnumber the daemon's descriptors."""

import signal

from support.cache import StockCache
from support.paths import GIB, MIB
from support.processes import run
from support.vault import await_whole
from support.wire import refused

SMALL_GPU = ("--simulate=t4", "--device-memory=1GiB", "--pinned-memory=0", "--require-keeping")
FEW_DESCRIPTORS = ("prlimit", "--nofile=768")  # Enough for 192 extents, of which 85 may be small.


def fill_small_extents(api, lease):
    blocks = []
    with refused("RESOURCE_EXHAUSTED", "only 85 small extents", "LIMIT_EXCEEDED"):
        while True:
            blocks.append(api.allocate(lease, MIB))
    return blocks


def test_a_full_gpu_is_kept_with_fewer_descriptors_than_granules(launch, vault):
    daemon = launch(*SMALL_GPU, *vault.flags, prefix=FEW_DESCRIPTORS)
    assert "only 16% of the GPUs' memory may be in small extents" in daemon.log
    api, lease = daemon.api, daemon.api.lease()
    small = fill_small_extents(api, lease)
    large = api.allocate(lease, (GIB - len(small) * MIB) // (8 * MIB) * 8 * MIB)
    assert len(small) == 170
    for block in (*small, large):
        api.write(block, b"%d" % block.id)
    await_whole(daemon)

    api = daemon.restart(signal.SIGTERM).api
    assert all(api.read(block, 0, 8) == (b"%d" % block.id)[:8] for block in (*small, large))
    api.free(large)
    assert fill_small_extents(api, lease) == []
    api.ReleaseLease(lease_id=lease)
    api.TrimPool()
    assert len(fill_small_extents(api, api.lease())) == 170


def test_the_cache_leaves_scarce_small_extents_to_jobs(launch, vault):
    api = launch(*SMALL_GPU, *vault.flags, prefix=FEW_DESCRIPTORS).api
    for block in fill_small_extents(api, lease := api.lease()):
        api.free(block)
    cache = StockCache(api)
    keys = cache.fill("k", 64, MIB)
    assert cache.held(keys, MIB) == keys
    assert len(fill_small_extents(api, lease)) == 170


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
