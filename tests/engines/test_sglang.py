"""The storage, made by SGLang's own factory, between SGLang's own host pools."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from host_pools import PAGE, filled, indices_of, mamba_pool, mha_pool, mla_pool, pages_of
from sglang.srt.managers.cache_controller import (
    HiCacheController,
    PrefetchOperation,
    storage_model_name,
)
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

import gpupool
from support.guides import sglang_extra_config

COMMON_LAYOUTS = "layer_first", "page_first", "page_first_direct", "page_unified"
POOLS = [
    *((mha_pool, layout) for layout in (*COMMON_LAYOUTS, "page_head")),
    *((mla_pool, layout) for layout in COMMON_LAYOUTS),
    (mla_pool, "page_first_kv_split"),
    (mla_pool, "layer_first_kv_split"),
]
KEYS = [f"{number:064x}" for number in range(24)]


@pytest.fixture
def attach(servers):
    """Makes a backend for a pool, by the steps of SGLang's controller."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(get_context().override_server_args())

        def attach(pool, extra=(), pools=(), model="model", **ranks):
            alone = {"tp_size": 2, "pp_size": 1, "attn_cp_size": 1}
            first = {"tp_rank": 0, "pp_rank": 0, "attn_cp_rank": 0}
            config = HiCacheStorageConfig(
                **alone | first | ranks,
                is_mla_model=isinstance(pool, MLATokenToKVPoolHost),
                enable_storage_metrics=False,
                is_page_first_layout=pool.layout == "page_first",
                model_name=storage_model_name(model, pool, pool.dtype),
                extra_config=sglang_extra_config(servers) | dict(extra),
            )
            backend = StorageBackendFactory.create_backend("dynamic", config, pool)
            stack.callback(backend.close)
            backend.register_mem_pool_host(pool)
            for name, other in dict(pools).items():
                backend.register_mem_host_pool_v2(other, name)
            backend.on_host_pools_registered()
            return backend

        yield attach


def move_pages(attach, source, target, extra, write, read):
    """Has the controller's functions store pages, and load them at other places of another pool."""

    def controller(pool):
        backend = attach(pool, extra)
        return SimpleNamespace(storage_backend=backend, storage_host_pool=pool, page_size=PAGE)

    writer, reader = controller(source), controller(target)
    origins, places = range(len(KEYS)), range(len(KEYS) + 3, 3, -1)
    expected, stored = pages_of(target), pages_of(source)
    for origin, place in zip(origins, places, strict=True):
        expected[place] = stored[origin]

    assert reader.storage_backend.batch_exists(KEYS) == 0
    assert write(writer, KEYS, indices_of(source, origins))
    assert reader.storage_backend.batch_exists([*KEYS, "absent", *KEYS]) == len(KEYS)
    operation = PrefetchOperation("request", [])
    assert read(reader, operation, [*KEYS, "absent"], indices_of(target, [*places, 1])) == len(KEYS)
    assert pages_of(target) == expected


@pytest.mark.parametrize(("make_pool", "layout"), POOLS)
def test_pages_move_without_a_copy(attach, devices, make_pool, layout):
    source, target = filled(make_pool(layout), 1), filled(make_pool(layout), 2)
    calls = HiCacheController._page_set_zero_copy, HiCacheController._page_get_zero_copy
    move_pages(attach, source, target, {}, *calls)
    entries = [device.stats().cache_entries for device in devices]
    assert all(entries) and sum(entries) == len(KEYS)


# SGLang has no flat form of a split page.
@pytest.mark.parametrize(("make_pool", "layout"), POOLS[:-2])
def test_pages_move_as_flat_tensors(attach, make_pool, layout):
    source, target = filled(make_pool(layout), 1), filled(make_pool(layout), 2)
    calls = HiCacheController._generic_page_set, HiCacheController._generic_page_get
    move_pages(attach, source, target, {"interface_v1": 0}, *calls)


def test_new_weights_under_the_same_name_find_no_old_page(attach):
    backend = attach(pool := filled(mha_pool("page_first"), 1))
    assert backend.batch_set_v1(KEYS[:1], indices_of(pool, [0])) == [True]
    assert backend.batch_exists(KEYS[:1]) == 1
    get_context().override("test", model_path="tuned")
    assert backend.batch_exists(KEYS[:1]) == 0


def test_no_two_forms_share_a_page(attach):
    """Nearly all of these pages have as many bytes, so only their keys keep them apart."""
    usual = "page_first"
    variants = [
        *((make_pool(layout), {}) for make_pool, layout in POOLS),
        (mha_pool(usual, dtype=torch.float16), {}),
        (mha_pool(usual, heads=4, width=8), {}),
        (mha_pool(usual, page=2 * PAGE, width=8), {}),
        *((mha_pool(usual), {name: 4}) for name in ("tp_size", "pp_size", "attn_cp_size")),
        (mha_pool(usual), {"tp_rank": 1}),
        (mha_pool(usual), {"pp_size": 4, "pp_rank": 1}),
        (mha_pool(usual), {"attn_cp_size": 4, "attn_cp_rank": 1}),
        (mha_pool(usual), {"model": "other"}),
    ]
    for pool, config in variants:
        backend = attach(pool, **config)
        assert backend.batch_exists(KEYS) == 0, (pool.layout, config)
        assert backend.batch_set_v1(KEYS[:1], indices_of(pool, [0])) == [True]


@pytest.mark.parametrize(("make_pool", "tp_rank"), [(mha_pool, 0), (mla_pool, 1)])
def test_a_hybrid_model_gets_all_its_pools_back(attach, make_pool, tp_rank):
    """With MLA, the second rank reads the first one's KV, and its own states and draft."""

    def make_pools(seed):
        pools = {
            PoolName.KV: make_pool("page_first"),
            PoolName.MAMBA: mamba_pool(),
            PoolName.DRAFT: mha_pool("page_first"),
            PoolName.SWA: make_pool("layer_first"),
        }
        return {name: filled(pool, seed + i) for i, (name, pool) in enumerate(pools.items())}

    def transfers(pools, names):
        return [
            PoolTransfer(
                name,
                indices_of(pools[name], pages),
                keys=[KEYS[i] for i in pages],
                hit_policy=policy,
            )
            for name, (pages, policy) in spans.items()
            if name in names
        ]

    spans = {
        PoolName.KV: (range(6), PoolHitPolicy.ALL_PAGES),
        PoolName.MAMBA: ([3], PoolHitPolicy.TRAILING_PAGES),
        PoolName.DRAFT: (range(5), PoolHitPolicy.ALL_PAGES),
        PoolName.SWA: ([2, 3], PoolHitPolicy.TRAILING_PAGES),
    }
    own = {PoolName.MAMBA, PoolName.DRAFT}
    first, source, target = make_pools(10), make_pools(20), make_pools(30)
    reader = attach(target[PoolName.KV], pools=target, tp_rank=tp_rank)
    sidecars = transfers(target, set(spans) - {PoolName.KV})

    written_by_first = set(spans) if tp_rank else set(spans) - own
    attach(first[PoolName.KV], pools=first).batch_set_v2(transfers(first, written_by_first))
    assert reader.batch_exists_v2(KEYS, sidecars).kv_hit_pages == 0
    attach(source[PoolName.KV], pools=source, tp_rank=tp_rank).batch_set_v2(transfers(source, own))
    found = reader.batch_exists_v2(KEYS, sidecars)
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (4, [4])
    assert found.extra_pool_hit_pages == {"kv": 6, "mamba": 4, "draft": 5, "swa": 4}

    expected = {name: pages_of(pool) for name, pool in target.items()}
    for name, (pages, _) in spans.items():
        stored = pages_of((source if name in own else first)[name])
        for page in pages:
            expected[name][page] = stored[page]
    loaded = reader.batch_get_v2(transfers(target, spans))
    assert loaded == {name: [True] * len(pages) for name, (pages, _) in spans.items()}
    assert {name: pages_of(pool) for name, pool in target.items()} == expected


def test_the_factory_refuses_a_token(attach, caplog):
    with pytest.raises(gpupool.InvalidArgumentError, match="GPUPOOL_TOKEN_FILE"):
        attach(mha_pool("page_first"), {"token": "hush"})
    assert "hush" not in caplog.text
