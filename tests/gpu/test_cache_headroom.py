"""The cache on a GPU that other processes use too. The tests in tests/integration/test_cache*.py
that take a backend run on hardware as well."""

import contextlib

import pytest
from test_usage import JOB, Machine, tell

from support.cache import StockCache
from support.paths import GIB, MIB
from support.processes import wait_until

HEADROOM, VALUE = GIB, 8 * MIB


def test_entries_give_way_when_another_process_eats_the_headroom(backend, launch, cuda_settings):
    if backend == "host":
        pytest.skip("it is about a GPU")
    with contextlib.ExitStack() as stack:
        machine = Machine(launch, cuda_settings, stack, "--headroom", HEADROOM)
        api, cache = machine.api, StockCache(machine.api)
        other = machine.start(*JOB)
        tell(other, "")
        free_bytes = wait_until(lambda: api.stats().reservable_bytes, "a sample")
        tell(other, f"take({free_bytes - GIB})")
        wait_until(lambda: api.stats().reservable_bytes <= GIB, "the other's memory to show")

        keys = cache.fill("key", GIB // VALUE + 1, VALUE)
        full_bytes = api.stats().cache_bytes
        assert full_bytes > GIB // 4
        tell(other, f"take({128 * MIB})")
        wait_until(lambda: api.stats().cache_bytes <= full_bytes - 128 * MIB, "the evictions")
        wait_until(lambda: api.stats().device_free_bytes >= HEADROOM, "the headroom")
        assert len(cache.held(keys, VALUE)) * VALUE >= full_bytes - 160 * MIB
