"""The storage for SGLang, on stand-ins for its types. tests/engines has it on the real ones."""

import collections
import ctypes
import importlib
import random
import sys
from types import SimpleNamespace

import pytest

import gpupool
from gpupool._sglang_pages import MODEL_ARGUMENTS
from support.guides import sglang_extra_config
from support.processes import pause

Result = collections.namedtuple("Result", "kv_hit_pages extra_pool_hit_pages restorable")
CONFIG = {
    "model_name": "model", "is_rank_replicated": False, "tp_rank": 0, "tp_size": 2, "pp_rank": 0,
    "pp_size": 2, "attn_cp_rank": 0, "attn_cp_size": 2, "dcp_rank": 0, "dcp_size": 2,
}  # fmt: skip
MODEL = SimpleNamespace(**dict.fromkeys(MODEL_ARGUMENTS))
KEYS = ["a", "b" * 5000, "c", "d"]


class Pool:
    """Four pages of one token, each with 8 bytes in each of two halves."""

    def __init__(self, seed=0, **form):
        self.page_size, self.layout, self.dtype = 1, "page_first", "bfloat16"
        vars(self).update(form)
        self.memory = ctypes.create_string_buffer(random.Random(seed).randbytes(64), 64)

    def get_page_buffer_meta(self, indices):
        start = ctypes.addressof(self.memory)
        addresses = [start + half + 8 * index for index in indices for half in (0, 32)]
        return addresses, [8] * len(addresses)

    def page(self, index):
        return self.memory.raw[8 * index :][:8] + self.memory.raw[32 + 8 * index :][:8]


def transfer(name, keys=None, indices=None, policy="all_pages"):
    return SimpleNamespace(name=name, keys=keys, host_indices=indices, hit_policy=policy)


@pytest.fixture
def make(launch, monkeypatch):
    """Makes a storage with the guide's extra config, on `make.daemon`."""
    stand_in = SimpleNamespace(
        HiCacheStorage=object, PoolTransferResult=Result, l3_page_span=lambda pool: pool.page_size
    )
    monkeypatch.setitem(sys.modules, "sglang.srt.mem_cache.hicache_storage", stand_in)
    context = SimpleNamespace(get_model=lambda: MODEL)
    monkeypatch.setitem(sys.modules, "sglang.srt.runtime_context", context)
    daemon = launch("--backend", "host", "--host-memory", "1GiB", "--listen", "127.0.0.1:0")
    made = []

    def make(pool, extra=(), pools=(), **config):
        extra = sglang_extra_config(daemon.tcp_address) | {"timeout": 60} | dict(extra)
        kind = getattr(importlib.import_module(extra["module_path"]), extra["class_name"])
        storage = kind(SimpleNamespace(**CONFIG | config, extra_config=extra), {})
        made.append(storage)
        storage.register_mem_pool_host(pool)
        for name, other in dict(pools).items():
            storage.register_mem_host_pool_v2(other, name)
        return storage

    make.daemon = daemon
    yield make
    for storage in made:
        storage.close()


def test_pages_move_between_pools(make):
    source, target = Pool(1), Pool(2)
    untouched = target.page(1)
    assert make(source).batch_set_v1([KEYS[0], KEYS[1], KEYS[3]], [0, 1, 3]) == [True] * 3
    reader = make(target)
    assert reader.batch_exists(KEYS) == 2
    assert [reader.exists(key) for key in KEYS] == [True, True, False, True]
    assert reader.batch_get_v1([KEYS[3], KEYS[2], KEYS[1]], [0, 3, 2]) == [True, False, True]
    assert [target.page(i) for i in range(3)] == [source.page(3), untouched, source.page(1)]
    assert reader.batch_get_v1([], []) == []


def test_flat_pages_are_apart_from_those_in_pieces(make):
    storage = make(Pool(), {"interface_v1": 0})
    assert storage.batch_set(KEYS[:2], [b"0" * 16, b"1" * 16]) and storage.set("c", b"2" * 16)
    assert storage.batch_exists(KEYS) == 3
    assert storage.batch_get(["d", "a"], [bytearray(16), bytearray(16)]) == [None, b"0" * 16]
    assert storage.get("c", bytearray(16)) == b"2" * 16
    other = make(Pool())
    assert (other.batch_exists(KEYS), other.batch_get_v1(["a"], [0])) == (0, [False])


def test_no_two_forms_share_a_key(make):
    assert make(Pool()).batch_set_v1(["a"], [0]) == [True]
    assert make(Pool(1)).batch_exists(["a"]) == 1
    others = {"model_name": "other"} | {
        name: 1 for name in CONFIG if name.endswith(("rank", "size"))
    }
    forms = {"page_size": 2, "layout": "page_head", "dtype": "float16", "storage_format_tag": "hnd"}
    found = [name for name in others if make(Pool(), **{name: others[name]}).batch_exists(["a"])]
    found += [name for name in forms if make(Pool(**{name: forms[name]})).batch_exists(["a"])]
    assert len(others) == 9 and found == []


@pytest.mark.parametrize("argument", ["model_path", "revision", "quantization"])
def test_two_models_under_one_served_name_share_no_key(make, monkeypatch, argument):
    assert (storage := make(Pool())).batch_set_v1(["a"], [0]) == [True]
    monkeypatch.setattr(MODEL, argument, "other")
    assert storage.batch_exists(["a"]) == make(Pool()).batch_exists(["a"]) == 0


def test_ranks_share_only_the_pools_that_are_the_same_on_each(make):
    pools = {"indexer": Pool(), "mamba": Pool(), "draft": Pool(head_num=2), "draft_swa": Pool()}
    transfers = [transfer(name, ["a"], [0]) for name in ("kv", *pools)]
    first, second = (make(Pool(), (), pools, is_rank_replicated=True, tp_rank=i) for i in (0, 1))
    first.batch_set_v2(transfers)
    shared = [name for name, (hit,) in second.batch_get_v2(transfers).items() if hit]
    assert shared == ["kv", "indexer", "draft_swa"]


def test_a_prefix_needs_what_each_pool_asks_for(make):
    storage = make(Pool(), pools={"indexer": Pool(), "swa": Pool()})
    keys = list("abcdefgh")
    for name, present in ("kv", "abcdefg"), ("indexer", "abcdefh"), ("swa", "adefg"):
        storage.batch_set_v2([transfer(name, list(present), [0] * len(present))])
    indexer, window = transfer("indexer"), transfer("swa", ["", ""], policy="trailing_pages")
    assert storage.batch_exists_v2(keys) == (7, {"kv": 7}, [1, 2, 3, 4, 5, 6, 7])
    assert storage.batch_exists_v2(keys, [window]) == (7, {"kv": 7, "swa": 7}, [1, 5, 6, 7])
    hits = {"kv": 7, "swa": 7, "indexer": 6}
    assert storage.batch_exists_v2(keys, [window, indexer]) == (6, hits, [1, 5, 6])
    assert storage.batch_exists_v2(["z"], [window, indexer]) == (0, {}, [])


def test_pools_without_bytes_and_with_grouped_pieces(make):
    def grouped(pool):
        flat = pool.get_page_buffer_meta
        pool.get_page_buffer_meta = lambda indices: [
            [numbers[i : i + 2] for i in range(0, len(numbers), 2)] for numbers in flat(indices)
        ]
        return pool

    source, target = grouped(Pool(1)), grouped(Pool(2))
    empty = Pool(get_page_buffer_meta=lambda _: None)
    transfers = [transfer("kv", KEYS[:2], [0, 1]), transfer("swa", KEYS, [0, 1, 2, 3])]
    done = {"kv": [True] * 2, "swa": [True] * 4}
    assert make(empty, pools={"swa": source}).batch_set_v2(transfers) == done
    reader = make(empty, pools={"swa": target})
    assert (reader.batch_get_v2(transfers), reader.batch_exists(KEYS)) == (done, 2)
    assert target.memory.raw == source.memory.raw


def test_it_starts_beside_a_hung_server_and_misses_on_a_dead_one(make):
    pause(make.daemon.process)
    storage = make(Pool(), {"timeout": 3600})
    make.daemon.kill()
    assert storage.batch_exists(KEYS) == 0
    assert storage.batch_set_v1(["a"], [0]) == storage.batch_get_v1(["a"], [0]) == [False]


def test_clearing_empties_its_namespace(make):
    storages = [make(Pool(), {"namespace": name}) for name in ("one", "two")]
    for storage in storages:
        storage.batch_set_v1(["a"], [0])
    storages[0].clear()
    assert [storage.batch_exists(["a"]) for storage in storages] == [0, 1]


def test_refusals_name_their_cause(make):
    storage = make(Pool(), pools={"swa": Pool()})
    for message, call in {
        "GPUPOOL_TOKEN_FILE": lambda: make(Pool(), {"token": "hush"}),
        "no setting 'server'": lambda: make(Pool(), {"server": "hush"}),
        "--enable-kv-cache-sharding": lambda: make(Pool(owned_storage_pages=None)),
        "need 2 indices, not 1": lambda: storage.batch_get_v1(["a", "b"], [0]),
        "'mamba' is not registered": lambda: storage.batch_set_v2([transfer("mamba", ["a"], [0])]),
        "block_groups": lambda: storage.batch_exists_v2(
            ["a"], [transfer("swa", policy="block_groups")]
        ),
    }.items():
        with pytest.raises(gpupool.InvalidArgumentError, match=message) as refusal:
            call()
        assert "hush" not in str(refusal.value)
