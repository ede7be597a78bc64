"""The cache lives in spare memory, and gives way to everything else."""

import random
import signal

import pytest

from support.cache import StockCache, keys_named, value_of
from support.paths import KIB, MIB
from support.processes import wait_until
from support.trust import as_tenant, reload, write_config
from support.wire import out_of_memory

SIZE, VALUE = 128 * MIB, 256 * KIB
CREATE = 3


@pytest.fixture
def daemon(start):
    return start(SIZE)


def fill(api, prefix="key"):
    return StockCache(api).fill(prefix, SIZE // VALUE + 8, VALUE)


def room(api):
    stats = api.stats()
    return stats.reservable_bytes, stats.largest_block_bytes, stats.largest_mappable_bytes


def test_a_full_cache_takes_no_room(api):
    before = room(api)
    keys = fill(api)
    stats = api.stats()
    assert stats.cache_bytes == stats.cache_reserved_bytes == stats.cached_bytes == SIZE
    assert (stats.active_bytes, stats.cache_evictions) == (0, 8)
    assert room(api) == before
    assert StockCache(api).held(keys, VALUE) == keys[8:]


@pytest.mark.parametrize("how", ["allocation", "mappable", "reservation", "external"])
@pytest.mark.parametrize("size", [32 * MIB, SIZE])
def test_it_gives_way_as_far_as_is_needed(api, how, size):
    keys = fill(api)
    reserves = how in ("reservation", "external")
    lease = api.lease(reserve_bytes=size * reserves, external=how == "external")
    if how != "external":
        block = api.allocate(lease, size, mappable=how == "mappable")
        assert api.read(block) == bytes(size)
        api.write(block, b"\xff" * size)
    cache = StockCache(api)
    held = cache.held(keys, VALUE)
    assert not set(held) & set(keys[: size // VALUE])
    assert len(held) * VALUE == SIZE - size

    assert cache.put([b"more"], [bytes(VALUE)]) == [size < SIZE]
    assert api.stats().cache_reserved_bytes == SIZE - size
    assert api.stats().num_oom == 0
    if how != "external":
        assert api.read(block) == b"\xff" * size


def test_a_request_that_cannot_fit_evicts_nothing(api):
    lease = api.lease()
    api.allocate(lease, SIZE // 2)
    fill(api)
    with out_of_memory():
        api.allocate(lease, SIZE // 2 + 2 * MIB)
    with out_of_memory():
        api.lease(reserve_bytes=SIZE // 2 + 2 * MIB)
    assert StockCache(api).put([b"huge"], [bytes(SIZE // 2 + 1)]) == [False]
    assert api.stats().cache_bytes == SIZE // 2


def test_it_never_uses_a_reservations_memory(api):
    lease = api.lease(reserve_bytes=SIZE // 2)
    api.free(api.allocate(lease, SIZE // 2))
    fill(api)
    assert api.stats().cache_bytes == SIZE // 2
    api.allocate(lease, SIZE // 2)
    assert api.stats().cache_bytes == SIZE // 2
    api.ReleaseLease(lease_id=lease)
    wait_until(lambda: fill(api) and api.stats().cache_bytes == SIZE, "the cache to grow")


def test_entries_go_before_an_evictable_name_and_never_evict_one(api):
    lease = api.lease()
    api.OpenName(lease_id=lease, name="model", mode=CREATE)
    block = api.allocate(lease, SIZE // 2)
    api.SealName(lease_id=lease, name="model", allocation_ids=[block.id], evictable=True)
    api.ReleaseLease(lease_id=lease)
    fill(api)
    api.free(api.allocate(lease := api.lease(), SIZE // 2))
    assert (api.stats().cache_bytes, len(api.ListNames().names)) == (0, 1)
    fill(api)
    api.allocate(lease, SIZE)
    assert (api.stats().cache_bytes, len(api.ListNames().names)) == (0, 0)


@pytest.mark.parametrize("limit", [0, 16 * MIB])
def test_the_flag_caps_it(start, limit):
    api = start(SIZE, "--cache-memory", limit).api
    keys = keys_named("key", 32)
    assert StockCache(api).put(keys, [bytes(MIB)] * 32) == [limit > 0] * 32
    stats = api.stats()
    assert stats.cache_bytes == stats.cache_limit_bytes == stats.reserved_bytes == limit


def test_mixed_sizes_waste_little(api):
    cache, rng = StockCache(api), random.Random(1)
    for batch in range(24):
        keys = keys_named(batch, 40)
        values = [value_of(key, int(2 ** rng.uniform(8, 22))) for key in keys]
        assert all(cache.put(keys, values))
        cache.get(rng.sample(keys, 10))
    assert cache.get(keys) == values
    assert api.stats().cache_bytes >= 0.95 * SIZE


def test_entries_in_use_outlast_a_scan(api):
    cache = StockCache(api)
    used = cache.fill("used", 32, VALUE)
    cache.get(used)
    fill(api)
    assert cache.held(used, VALUE) == used


def test_idle_trimming_spares_entries_but_not_what_they_have_left(start):
    api = start(SIZE, "--idle-trim", "100ms").api
    cache = StockCache(api)
    keys = cache.fill("key", 16, MIB)
    api.free(api.allocate(api.lease(), 64 * MIB))
    wait_until(lambda: api.stats().reserved_bytes < 64 * MIB, "the trim")
    assert cache.held(keys, MIB) == keys
    cache.delete(keys)
    wait_until(lambda: api.stats().reserved_bytes == 0, "the empty pages")


def test_a_restart_with_a_lower_cap_evicts(start, vault):
    daemon = start(SIZE, *vault.flags)
    keys = fill(daemon.api)
    daemon.command += ["--cache-memory", "32MiB"]
    daemon.restart(signal.SIGTERM)
    assert len(StockCache(daemon.api).held(keys, VALUE)) * VALUE == 32 * MIB
    assert daemon.api.read(daemon.api.allocate(daemon.api.lease(), SIZE)) == bytes(SIZE)


class TestTenants:
    @pytest.fixture
    def serve(self, launch, folder):
        def serve(**tenants):
            config = write_config(folder / "config", tenants | {"ops": {"role": "admin"}})
            daemon = launch("--backend", "host", "--host-memory", SIZE, "--config", config)
            return daemon, *(as_tenant(daemon, name) for name in tenants)

        return serve

    @staticmethod
    def held_by(api):
        return sum(item.size_bytes for item in api.ListNamespaces().namespaces)

    def test_entries_count_against_the_quota_and_yield_to_allocations(self, serve, folder):
        daemon, red = serve(red={"quota": 32 * MIB})
        fill(red)
        assert self.held_by(red) == 32 * MIB
        red.allocate(red.lease(), 24 * MIB)
        assert self.held_by(red) == 8 * MIB
        write_config(folder / "config", {"red": {"quota": 28 * MIB}})
        reload(daemon)
        wait_until(lambda: self.held_by(red) == 4 * MIB, "the lower quota")

    def test_a_removed_tenant_leaves_no_entry(self, serve, folder):
        daemon, red, blue = serve(red={}, blue={})
        fill(red)
        write_config(folder / "config", {"blue": {}})
        reload(daemon)
        wait_until(lambda: blue.stats().cache_reserved_bytes == 0, "the entries to go")

    def test_each_gets_an_equal_share_and_keeps_it(self, serve):
        _, red, blue, green = serve(red={}, blue={}, green={})
        fill(red)
        fill(blue)
        assert self.held_by(red) == self.held_by(blue) == SIZE // 2
        few = StockCache(green).fill("few", 8, VALUE)
        for api in (red, blue):
            fill(api, "more")
            assert self.held_by(api) >= SIZE // 3
        assert StockCache(green).held(few, VALUE) == few
