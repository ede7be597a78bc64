"""The cache: values under keys, in memory that nobody else needs."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from gpupool import _abi
from gpupool._abi import CACHE_VERBS, CacheVerb
from gpupool._arguments import text
from gpupool._arrays import Array, borrow
from gpupool._background import Background
from gpupool._calls import Function, call
from gpupool._native import CacheItems
from gpupool._resource import Resource

T = TypeVar("T")
Keys: TypeAlias = Iterable[bytes | str]
Values: TypeAlias = "Iterable[Array | Sequence[Array]]"

VERB_NUMBERS = {verb: number for number, verb in CACHE_VERBS.items()}


def _adapt(piece: Any, index: int, to_fill: bool) -> Any:
    """A plain buffer over a tensor. For anything else, `borrow` says what is wrong with it."""
    loan = contextlib.ExitStack()
    try:
        address, size = loan.enter_context(borrow(piece, to_fill=to_fill))
    except (TypeError, ValueError) as error:
        raise type(error)(f"item {index}: {error}") from None
    buffer = (ctypes.c_char * size).from_address(address)
    vars(buffer)["loan"] = loan
    return buffer


def _as_arguments(items: CacheItems) -> tuple[Any, int]:
    return _abi.gpupool_cache_item.from_address(items.address), items.count


class CacheBatch(Background[T]):
    """A batch under way, from `Cache.put_async` and its like. It can be awaited.

    It keeps its values and buffers alive until one of its methods finds that it has ended. If it
    becomes garbage before that, its finalizer waits for the end.
    """

    def __init__(
        self, cache: "Cache", verb: CacheVerb, items: CacheItems, read: Callable[[CacheItems], T]
    ) -> None:
        super().__init__()
        self._items, self._read = items, read
        self._results: T | None = None
        self._running.kept.callback(items.release_views)
        try:
            arguments = VERB_NUMBERS[verb], cache._name, *_as_arguments(items)
            self._start(_abi.gpupool_cache_start, cache._client, *arguments)
        except BaseException:
            self._running.finish()
            raise

    def _outcome(self) -> T:
        if self._results is None:
            self._results = self._read(self._items)
        return self._results


class Cache:
    """One namespace of the cache, over all of a client's servers. Any thread may use it.

    A key is bytes or a str. A value or a buffer is any contiguous buffer, or a list or a tuple of
    them, which are its pieces. The keys of a server that cannot be reached are misses.
    """

    def __init__(self, client: Resource, name: str) -> None:
        self._client = client
        self._name = text("the namespace", name)
        # An empty batch calls no server, and makes a bad name fail here.
        self.contains(())

    @property
    def name(self) -> str:
        return self._name.decode()

    def __repr__(self) -> str:
        return f"<gpupool.Cache {self.name!r}>"

    def _run(self, function: Function, items: CacheItems, *outputs: object) -> CacheItems:
        try:
            call(function, self._client, self._name, *_as_arguments(items), *outputs)
        finally:
            items.release_views()
        return items

    def put(self, keys: Keys, values: Values) -> list[bool]:
        """Whether each key is present now. One that was already keeps its first value."""
        return self._run(_abi.gpupool_cache_put, CacheItems(keys, values, False, _adapt)).flags()

    def get(self, keys: Keys) -> list[bytes | None]:
        """Each key's value, or None for a miss. `get_into` spares a copy."""
        return self._run(_abi.gpupool_cache_get, CacheItems(keys)).take_values()

    def get_into(self, keys: Keys, buffers: Values) -> list[bool]:
        """Whether each buffer got its key's value. A value of another size is a miss.

        After a miss, the buffer may hold anything.
        """
        items = CacheItems(keys, buffers, True, _adapt)
        return self._run(_abi.gpupool_cache_get_into, items).flags()

    def contains(self, keys: Keys) -> list[bool]:
        return self._run(_abi.gpupool_cache_contains, CacheItems(keys)).flags()

    def count_prefix(self, keys: Keys) -> int:
        """How many of the leading keys are present."""
        count = ctypes.c_size_t()
        self._run(_abi.gpupool_cache_count_prefix, CacheItems(keys), ctypes.byref(count))
        return count.value

    def delete(self, keys: Keys) -> list[bool]:
        """Whether each key was present. A server that was not reached may serve one again."""
        return self._run(_abi.gpupool_cache_delete, CacheItems(keys)).flags()

    def put_async(self, keys: Keys, values: Values) -> CacheBatch[list[bool]]:
        return CacheBatch(self, "put", CacheItems(keys, values, False, _adapt), CacheItems.flags)

    def get_async(self, keys: Keys) -> CacheBatch[list[bytes | None]]:
        return CacheBatch(self, "get", CacheItems(keys), CacheItems.take_values)

    def get_into_async(self, keys: Keys, buffers: Values) -> CacheBatch[list[bool]]:
        items = CacheItems(keys, buffers, True, _adapt)
        return CacheBatch(self, "get_into", items, CacheItems.flags)

    def contains_async(self, keys: Keys) -> CacheBatch[list[bool]]:
        return CacheBatch(self, "contains", CacheItems(keys), CacheItems.flags)

    def delete_async(self, keys: Keys) -> CacheBatch[list[bool]]:
        return CacheBatch(self, "delete", CacheItems(keys), CacheItems.flags)
