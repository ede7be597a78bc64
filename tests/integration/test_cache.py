"""The cache's calls, as independent clients see them. test_cache_room.py has its memory."""

import queue
import random

import grpc
import pytest

from support.cache import DirectCache, StockCache, keys_named, value_of, values_in
from support.direct import Refusal, call_frame, data_frames, on_direct_transports
from support.paths import GIB, KIB, MIB
from support.processes import wait_until
from support.trust import as_tenant, write_config
from support.wire import TIMEOUT, refused, span


@pytest.fixture
def cache(daemon, transport, direct):
    return StockCache(daemon.api) if transport == "grpc" else DirectCache(direct(daemon))


@pytest.mark.transports
def test_values_of_any_size_come_back_whole(daemon, cache):
    sizes = [1, 63, 64, 65, 4097, MIB - 1, MIB, 3, 5 * MIB + 1, 33 * MIB, 7]
    keys = [b"\0", b"k" * 512, *keys_named("é", len(sizes) - 2)]
    values = [random.Random(size).randbytes(size) for size in sizes]
    assert cache.get(keys) == [None] * len(keys)
    assert all(cache.put(keys, values))
    assert cache.contains([b"other", *keys]) == [False] + [True] * len(keys)
    assert cache.get([keys[3], b"other", *keys]) == [values[3], None, *values]
    assert cache.get(keys[:3], [2, 0, 64]) == [None, values[1], values[2]]
    assert cache.put([keys[0], b"new", b"new"], [b"second", b"1", b"22"]) == [True] * 3
    assert cache.get([keys[0], b"new"]) == [values[0], b"1"]
    assert cache.delete([b"new", b"new", b"other"]) == [True, False, False]
    assert cache.get([]) == cache.put([], []) == cache.contains([]) == []

    stats = daemon.api.stats()
    assert (stats.cache_bytes, stats.cache_entries, stats.cache_puts) == (sum(sizes), 11, 12)
    assert (stats.cache_hits, stats.cache_misses) == (16, 13)
    assert (stats.cache_lookup_hits, stats.cache_lookup_misses) == (11, 1)
    assert stats.active_bytes == stats.cache_evictions == stats.cache_failed_puts == 0
    assert sum(sizes) <= stats.cache_reserved_bytes <= stats.cached_bytes


@pytest.mark.transports("socket", "grpc")
def test_the_largest_batch_works(cache):
    keys = [key.ljust(50, b".") for key in keys_named("", 16384)]
    assert all(cache.put(keys, keys))
    assert cache.get(keys) == keys
    assert all(cache.contains(keys))
    assert all(cache.delete(keys))


@pytest.mark.transports("ring", "grpc")
def test_a_bad_request_names_its_fault_and_stores_nothing(daemon, cache):
    def fails(words, call, *arguments):
        with pytest.raises((Refusal, grpc.RpcError), match=words):
            call(*arguments)

    fails("key 1 has 0 bytes", cache.put, [b"a", b""], [b"1", b"2"])
    fails("key 0 has 513 bytes", cache.contains, [b"k" * 513])
    fails("value 1 has 0 bytes", cache.put, [b"a", b"b"], [b"1", b""])
    fails("2 keys, but 1 sizes", cache.put, [b"a", b"b"], [b"1"])
    fails("value 0 has 1073741825 bytes", cache.get, [b"a"], [GIB + 1])
    fails("16384", cache.delete, [b"a"] * 16385)
    for cache.name_space, words in [("", "is empty"), ("n" * 513, "512")]:
        fails(words, cache.get, [b"a"])
    assert daemon.api.stats().cache_entries == 0


def test_a_stream_may_not_say_more_than_it_announced(api):
    first = StockCache(api).request([b"a"], [2])
    with refused("INVALID_ARGUMENT", "more data"):
        api.PutValues([first, {"data": b"123"}])
    with refused("INVALID_ARGUMENT", "only the first"):
        api.PutValues([first, first])
    assert list(api.PutValues([first | {"data": b"1"}]).stored) == [False]
    assert api.stats().cache_entries == 0


@on_direct_transports
def test_a_writer_that_stalls_or_dies_holds_nobody_up(daemon, direct):
    cache, stalled = StockCache(daemon.api), direct(daemon)
    keys = [b"whole", b"raced", b"never"]
    request = cache.request(keys, [5, 2 * MIB, 1])
    stalled.send(call_frame("PutValues", **request) + data_frames(b"1" * MIB, is_last=False))
    wait_until(lambda: cache.contains(keys) == [True, False, False], "the first value")
    assert cache.put([b"raced"], [b"faster"]) == [True]
    stalled.close()
    wait_until(lambda: daemon.api.stats().cache_failed_puts == 1, "the end of the put")
    assert cache.get(keys) == [b"11111", b"faster", None]


def test_stalled_transfers_keep_no_memory_from_a_job(start, direct):
    daemon = start(128 * MIB)
    api, cache = daemon.api, StockCache(daemon.api)
    [key] = cache.fill("large", 1, 64 * MIB)
    reader = DirectCache(direct(daemon))
    reader.begin_get([key])
    replies = api.GetValues(**cache.request([key]))
    begun = [next(replies), next(replies)]
    messages = queue.Queue()
    messages.put(cache.request([b"first", b"slow"], [1, 2 * KIB]) | {"data": b"1" * KIB})
    put = api.start("PutValues", iter(messages.get, None))
    wait_until(lambda: cache.contains([b"first"]) == [True], "the put")

    lease = api.lease(reserve_bytes=128 * MIB)
    block = api.allocate(lease, 128 * MIB)
    assert api.read(block) == bytes(128 * MIB)
    api.write(block, secret := b"\xa5" * (128 * MIB))
    messages.put({"data": b"2" * (KIB + 1)})
    messages.put(None)
    assert list(put.result(TIMEOUT).stored) == [True, False]
    rest = list(replies)
    assert values_in(begun + rest) == reader.finish_get([key]) == [None]
    assert not any(secret[:64] in reply.data for reply in rest)
    assert api.read(block) == secret


def test_namespaces_are_listed_and_cleared(fake):
    api = fake("t4,t4", "--device-memory", 64 * MIB).api
    first, second = StockCache(api, "first"), StockCache(api, "é <b>")
    keys = first.fill("key", 3000, 100)
    second.fill("key", 40, 7)
    pages = api.pages("ListNamespaces", page_size=1)
    listed = [item for page in pages for item in page.namespaces]
    assert len({(item.name, item.device) for item in listed}) == len(listed) == 4
    assert sum(item.size_bytes for item in listed) == 300_280

    cleared = api.ClearNamespace(name_space="first")
    assert (cleared.entry_count, cleared.size_bytes) == (3000, 300_000)
    assert not any(first.contains(keys))
    assert len(second.held(keys[:40], 7)) == 40
    assert first.put(keys[:1], [b"anew"]) == [True]
    assert first.get(keys[:2]) == [b"anew", None]
    assert api.ClearNamespace(name_space="unknown").entry_count == 0


def test_keys_spread_over_devices_by_their_size(fake):
    api = fake("t4,a100", "--headroom", 0).api
    StockCache(api).fill("key", 8000, 1)
    small, large = (api.stats(index) for index in "01")
    share = small.cache_limit_bytes / (small.cache_limit_bytes + large.cache_limit_bytes)
    assert share < 0.3
    assert small.cache_entries == pytest.approx(8000 * share, rel=0.1)


@pytest.mark.transports("socket")
def test_a_get_waits_for_no_other_device(fake, folder, direct):
    gate, held = folder / "gate", folder / "gate.held"
    daemon = fake("t4,t4", FAKE_CUDA_FAULTS=f"cuMemcpyHtoDAsync_v2:@{gate}:hold")
    api, cache = daemon.api, DirectCache(direct(daemon))
    for key in keys_named("key", 64):
        assert cache.put([key], [b"value"]) == [True]
        if api.stats("1").cache_entries:
            break
    targets = [api.allocate(api.lease(device="0"), 4) for _ in range(2)]
    writes = []
    gate.touch()
    try:
        for target in targets:  # One for each of the device's workers.
            writes.append(api.start("Write", iter([{"ranges": [span(target)], "data": b"late"}])))
            wait_until(held.exists, "the write to reach the driver")
            held.unlink()
        assert cache.get([key]) == [b"value"]
    finally:
        gate.unlink()
    for write in writes:
        write.result()


def test_no_tenant_reaches_anothers_keys(launch, folder):
    tenants = {"red": {}, "blue": {}, "ops": {"role": "admin"}}
    config = write_config(folder / "config", tenants)
    daemon = launch("--backend", "host", "--config", config)
    red, blue, ops = (as_tenant(daemon, name) for name in tenants)
    assert StockCache(red).put([b"key"], [b"red's"]) == [True]
    for stranger in (StockCache(blue), StockCache(ops)):
        assert stranger.get([b"key"]) == [None]
        assert stranger.contains([b"key"]) == stranger.delete([b"key"]) == [False]
    assert not blue.ListNamespaces().namespaces
    assert blue.ClearNamespace(name_space="models").entry_count == 0
    with refused("PERMISSION_DENIED"):
        blue.ClearNamespace(name_space="models", tenant="red")
    assert StockCache(blue).put([b"key"], [b"blue's"]) == [True]
    assert StockCache(red).get([b"key"]) == [b"red's"]

    assert {item.tenant for item in ops.ListNamespaces().namespaces} == {"red", "blue"}
    assert ops.ClearNamespace(name_space="models", tenant="red").entry_count == 1
    assert [StockCache(api).get([b"key"]) for api in (red, blue)] == [[None], [b"blue's"]]


def test_entries_outlast_a_restart(kept):
    cache = StockCache(kept.api)
    small, large = cache.fill("small", 500, 1000), cache.fill("large", 3, 9 * MIB + 1)
    cache.delete(small[::2])
    StockCache(kept.api, "cleared").fill("key", 2000, 10)
    kept.api.ClearNamespace(name_space="cleared")
    before = kept.api.stats()

    kept.restart()
    cache, after = StockCache(kept.api), kept.api.stats()
    for name in ("cache_bytes", "cache_entries", "cache_puts"):
        assert getattr(after, name) == getattr(before, name)
    assert [item.name for item in kept.api.ListNamespaces().namespaces] == ["models"]
    more = cache.fill("more", 500, 1000)
    assert cache.held(small + more, 1000) == small[1::2] + more
    assert cache.held(large, 9 * MIB + 1) == large
    assert value_of(small[0], 1000) not in cache.get(small)


def test_entries_hold_no_drain_up(kept):
    StockCache(kept.api).fill("key", 10, MIB)
    assert kept.api.Drain().stopping
    assert kept.process.wait(TIMEOUT) == 0
    assert kept.start().api.stats().cache_entries == 0
