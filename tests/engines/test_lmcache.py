"""The connector under LMCache's own benchmark and adapter."""

import contextlib
import json
import re

import pytest
import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.native_plugin_l2_adapter import NativePluginL2AdapterConfig
from lmcache.v1.memory_management import MemoryFormat, MemoryObjMetadata, TensorMemoryObj

from support.guides import guide_block, lmcache_adapter
from support.processes import run, wait_until
from support.python import package_settings

SHAPE = 2, 4, 256, 64


def run_bench(servers):
    command = guide_block("lmcache.md", "lmcache bench l2")
    adapter = json.dumps(lmcache_adapter(servers))
    result = run("bash", "-c", command, ADAPTER=adapter, **package_settings())
    print(result.stdout, result.stderr)
    return result


def test_the_benchmark_gets_its_data_back(servers, devices):
    result = run_bench(servers)
    assert result.returncode == 0
    assert re.search(r"\[Verify\].* 64 keys", result.stdout)
    # For the stores, the lookups and the loads.
    assert re.findall(r"Total success:?\s+(\d+)", result.stdout) == ["192"] * 3
    assert all(device.stats().cache_hits for device in devices)


def test_the_benchmark_fails_without_a_server(folder):
    result = run_bench(f"unix:{folder}/absent")
    assert result.returncode == 1
    assert re.findall(r"Total success:?\s+(\d+)", result.stdout) == ["0"] * 3


@pytest.fixture
def adapter(servers):
    config = NativePluginL2AdapterConfig.from_dict(lmcache_adapter(servers))
    with contextlib.closing(create_l2_adapter(config)) as adapter:
        yield adapter


def make_chunk(shape, dtype, seed):
    size = shape.numel() * dtype.itemsize
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(256, (size,), dtype=torch.uint8, generator=generator)
    metadata = MemoryObjMetadata(
        shape, dtype, 0, size, ref_count=1, fmt=MemoryFormat.KV_2LTD, shapes=[shape], dtypes=[dtype]
    )
    return TensorMemoryObj(data, metadata, parent_allocator=None)


def result_of(query, task):
    (bitmap,) = wait_until(lambda: [it for it in [query(task)] if it is not None], "the adapter")
    return bitmap.test(0)


def test_chunks_of_one_size_stay_apart(adapter):
    """Each variant differs from the first in one thing, and all have as many bytes."""

    def variant(model="/models/" + "m" * 600, world=2, rank=0, shape=SHAPE, dtype=torch.bfloat16):
        key = ObjectKey(b"hash", model, ObjectKey.ComputeKVRank(world, rank, world, rank))
        return key, torch.Size(shape), dtype

    def exists(key, shape, dtype):
        task = adapter.submit_lookup_and_lock_task([key], {0: MemoryLayoutDesc([shape], [dtype])})
        return result_of(adapter.query_lookup_and_lock_result, task)

    variants = [
        variant(),
        variant(model="/models/" + "m" * 600 + "2"),
        variant(world=4),
        variant(rank=1),
        variant(dtype=torch.float16),
        # Two ranks that split the layers, and not the heads.
        variant(shape=(2, 2, 256, 128)),
    ]
    for seed, (key, *layout) in enumerate(variants):
        assert not exists(key, *layout)
        chunk = make_chunk(*layout, seed)
        task = adapter.submit_store_task([key], [chunk])
        assert wait_until(adapter.pop_completed_store_tasks, "the store")[task].is_successful()
        assert exists(key, *layout)
    for seed, (key, *layout) in enumerate(variants):
        chunk = make_chunk(*layout, seed=100)
        assert result_of(adapter.query_load_result, adapter.submit_load_task([key], [chunk]))
        assert torch.equal(chunk.raw_data, make_chunk(*layout, seed).raw_data)
    adapter.delete([key for key, *_ in variants])
    assert not any(exists(*each) for each in variants)
