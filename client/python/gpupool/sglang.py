"""gpupool's cache as the storage of SGLang's HiCache. Importing this imports SGLang."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransferResult, l3_page_span
from sglang.srt.runtime_context import get_model

from gpupool._arrays import Array
from gpupool._engines import open_cache, scoped_keys
from gpupool._errors import InvalidArgumentError
from gpupool._sglang_pages import Pieces, pieces_of_pages, scope_of

__all__ = ["Storage"]

KV = "kv"
# The entries of the extra config that SGLang reads itself.
SETTINGS_OF_SGLANG = (
    "backend_name", "module_path", "class_name", "interface_v1", "tp_lcm_size",
    "prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token",
    "hicache_storage_pass_prefix_keys",
)  # fmt: skip


def _usable_lengths(transfer: Any, present: list[bool]) -> set[int]:
    """The lengths of the prefixes that one pool can restore, given which of its pages are there."""
    if transfer.hit_policy == "all_pages":
        needed = len(present)
    elif transfer.hit_policy == "trailing_pages":
        needed = max(1, len(transfer.keys or ()))
    else:
        raise InvalidArgumentError(f"gpupool does not support the hit policy {transfer.hit_policy}")
    # For each prefix, how many pages at its end are present.
    runs = itertools.accumulate(present, lambda run, found: run + 1 if found else 0, initial=0)
    return {length for length, run in enumerate(runs) if length and run >= min(needed, length)}


class Storage(HiCacheStorage):  # type: ignore[misc]
    """SGLang makes one for each rank, from the extra config that docs/sglang.md describes.

    It calls the methods that move pages on threads of its own, apart from its scheduler.
    """

    # It makes every rank write such pools, as `scope_of` expects.
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, factory_options: object = None) -> None:
        extra = storage_config.extra_config or {}
        settings = {name: extra[name] for name in extra if name not in SETTINGS_OF_SGLANG}
        self._client, self._cache = open_cache("SGLang", settings)
        self._config = storage_config
        self._kv_is_zero_copy = bool(extra.get("interface_v1"))
        self._pools: dict[str, Any] = {KV: None}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if hasattr(host_pool, "owned_storage_pages"):
            raise InvalidArgumentError("gpupool does not support --enable-kv-cache-sharding")
        self._pools[str(host_pool_name)] = host_pool

    def clear(self) -> None:
        """Clears the whole namespace, for every model and rank that uses it."""
        self._client.clear_cache(self._cache.name)

    def close(self) -> None:
        self._client.close()

    def _keys(self, name: str, keys: Sequence[str], *, zero_copy: bool) -> list[bytes]:
        """A page's pieces may come in another order than the bytes of its flat tensor."""
        # The model's path changes when SGLang loads new weights.
        scope = scope_of(self._config, get_model(), name, self._pools[name])
        return scoped_keys((scope, zero_copy), keys)

    # Lookups

    def exists(self, key: str) -> bool:
        forms = [*self._keys(KV, [key], zero_copy=False), *self._keys(KV, [key], zero_copy=True)]
        return any(self._cache.contains(forms))

    def batch_exists(self, keys: Sequence[str], extra_info: object = None) -> int:
        """How many of the leading pages are present."""
        return self._cache.count_prefix(self._keys(KV, keys, zero_copy=self._kv_is_zero_copy))

    def batch_exists_v2(
        self,
        keys: Sequence[str],
        pool_transfers: Sequence[Any] | None = None,
        extra_info: object = None,
    ) -> Any:
        """The prefixes that the KV pool and all these others can restore."""
        transfers = pool_transfers or ()
        wanted = self._keys(KV, keys, zero_copy=self._kv_is_zero_copy)
        for transfer in transfers:
            wanted += self._keys(transfer.name, keys, zero_copy=True)
        present = self._cache.contains(wanted)
        kv_pages = [*present[: len(keys)], False].index(False)
        longest, common = {KV: kv_pages}, set(range(1, kv_pages + 1))
        for number, transfer in enumerate(transfers, 1):
            lengths = _usable_lengths(transfer, present[number * len(keys) :][:kv_pages])
            longest[transfer.name] = max(lengths, default=0)
            common &= lengths
        # SGLang's own backends leave out a pool that has nothing.
        hits = {name: length for name, length in longest.items() if length}
        return PoolTransferResult(max(common, default=0), hits, sorted(common))

    # Pages that move straight to and from the host pools

    def _locate(
        self, name: str, keys: Sequence[str], indices: Any
    ) -> tuple[list[bytes], list[Pieces]]:
        pool = self._pools.get(name)
        if pool is None:
            raise InvalidArgumentError(f"the host pool {name!r} is not registered")
        given, needed = 0 if indices is None else len(indices), len(keys) * l3_page_span(pool)
        if given != needed:
            raise InvalidArgumentError(
                f"{len(keys)} pages of the pool {name!r} need {needed} indices, not {given}"
            )
        return self._keys(name, keys, zero_copy=True), pieces_of_pages(pool, indices, len(keys))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._cache.get_into(*self._locate(KV, keys, host_indices))

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._cache.put(*self._locate(KV, keys, host_indices))

    def _move_pools(
        self, move: Callable[[list[bytes], list[Pieces]], list[bool]], transfers: Sequence[Any]
    ) -> dict[str, list[bool]]:
        """All the pools go in one batch."""
        located = [self._locate(it.name, it.keys or (), it.host_indices) for it in transfers]
        all_keys = [key for keys, _ in located for key in keys]
        moved = iter(move(all_keys, [page for _, pages in located for page in pages]))
        results: dict[str, list[bool]] = {}
        for transfer, (keys, _) in zip(transfers, located, strict=True):
            results.setdefault(transfer.name, []).extend(itertools.islice(moved, len(keys)))
        return results

    def batch_get_v2(
        self, transfers: Sequence[Any], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._move_pools(self._cache.get_into, transfers)

    def batch_set_v2(
        self, transfers: Sequence[Any], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._move_pools(self._cache.put, transfers)

    # Pages as flat tensors, which SGLang uses without "interface_v1"

    def batch_get(
        self, keys: Sequence[str], target_locations: Sequence[Array], target_sizes: object = None
    ) -> list["Array | None"]:
        found = self._cache.get_into(self._keys(KV, keys, zero_copy=False), target_locations)
        return [page if hit else None for page, hit in zip(target_locations, found, strict=True)]

    def batch_set(
        self,
        keys: Sequence[str],
        values: Sequence[Array],
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        return all(self._cache.put(self._keys(KV, keys, zero_copy=False), values))

    def get(self, key: str, target_location: Array, target_sizes: object = None) -> "Array | None":
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Array, target_location: object = None, target_sizes: object = None
    ) -> bool:
        return self.batch_set([key], [value])
