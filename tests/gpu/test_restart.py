"""A GPU's memory outlasts its daemon. On hardware, this shows that descriptors alone keep it."""

import random

import pytest

from support.cuda import check_cuda_program
from support.paths import GIB, MIB
from support.processes import wait_until
from support.soak import descriptor_count
from support.wire import about, span

PINNED = 2


@pytest.fixture
def gpu(backend, start, vault):
    if backend == "host":
        pytest.skip("the host device has no GPU memory")
    daemon = start(4 * GIB, *vault.flags)
    assert daemon.api.ListDevices().vault_shortfall == ""
    return daemon


def test_every_byte_outlasts_a_time_in_which_no_process_uses_the_gpu(gpu):
    api, rng = gpu.api, random.Random(1)
    free_bytes, lease = api.stats().device_free_bytes, api.lease()
    specs = [{}, {"mappable": True}, {"heap": PINNED}, {"heap": PINNED, "mappable": True}]
    contents = [(api.allocate(lease, 21 * MIB, **spec), rng.randbytes(21 * MIB)) for spec in specs]
    for block, data in contents:
        api.write(block, data)
    large = api.allocate(lease, 3 * GIB)
    ends = [span(large, offset, MIB) for offset in (0, GIB, 3 * GIB - MIB)]
    for value, end in enumerate(ends, 1):
        api.Fill(range=end, value=value)

    api = gpu.restart().restart().api
    assert [api.read(block) == data for block, data in contents] == [True] * len(specs)
    for value, end in enumerate(ends, 1):
        assert api.read(large, end["offset"], MIB) == bytes([value]) * MIB

    api.ReleaseLease(lease_id=lease)
    lease = api.lease()
    assert not any(api.read(api.allocate(lease, 3 * GIB), GIB, MIB))
    api.ReleaseLease(lease_id=lease)
    api.TrimPool()
    wait_until(lambda: api.stats().device_free_bytes == about(free_bytes), "the driver's memory")


def test_an_extent_takes_the_descriptors_that_are_set_aside_for_it(gpu, backend):
    lease = gpu.api.lease()
    before = descriptor_count(gpu.process.pid)
    gpu.api.allocate(lease, 100 * 8 * MIB)
    each = round((descriptor_count(gpu.process.pid) - before) / 100)
    assert each == (3 if backend == "fake" else 1)


def test_a_block_from_before_a_restart_can_be_mapped(gpu, cuda_settings):
    block = gpu.api.allocate(gpu.api.lease(), MIB, mappable=True)
    gpu.api.write(block, b"before")
    program = f"""
        buffer = lease.hold({block.id}, mapped=True)
        address = buffer.__cuda_array_interface__["data"][0]
        assert get(address, 6) == b"before"
        put(address, b"after!")
    """
    check_cuda_program(program, gpu.restart(), **cuda_settings)
    assert gpu.restart().api.read(block, 0, 6) == b"after!"
