"""Entries for the tests of what lists, counts and clears them."""

from support.cache import StockCache
from support.paths import MIB


def put_entries(api, name_space, count, size=MIB):
    """Gives the keys. Some may be evicted by the later ones."""
    return StockCache(api, name_space).fill("key", count, size)


def present(api, name_space, keys):
    return sum(StockCache(api, name_space).contains(keys))


def use_cache(api):
    """Leaves 3 entries of 1 MiB, 2 hits, 1 miss, and 4 lookups of which 3 found their key."""
    keys = put_entries(api, "model", 3)
    StockCache(api, "model").get([*keys[:2], b"absent"])
    assert present(api, "model", [*keys, b"absent"]) == 3
