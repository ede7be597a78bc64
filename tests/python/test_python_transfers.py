"""Asynchronous, scattered copies."""

import asyncio
import contextlib
import gc
import math
import random
import select
import signal

import pytest

import gpupool
from support.clients import connect
from support.paths import MIB
from support.processes import pause


@pytest.fixture
def block(host):
    with connect(host, timeout=60) as client:
        yield client.device(0).lease().alloc(8 * MIB)


@pytest.mark.transports()
def test_pieces_go_and_come_back_in_order(block):
    client, data = block.lease.device.client, random.Random(1).randbytes(8 * MIB)
    places = range(0, 8 * MIB, 64 << 10)
    pages = [bytearray(64 << 10) for _ in places]

    async def spill_and_restore():
        writing = client.write_async((block, data[at : at + (64 << 10)], at) for at in places)
        reading = client.read_async((block, p, at) for p, at in zip(pages, places, strict=True))
        await asyncio.gather(writing, reading, asyncio.ensure_future(reading))

    asyncio.run(spill_and_restore())
    assert b"".join(pages) == data
    client.write_async([(block[1:], b"dropped")])
    assert block.read(7, 1) == b"dropped"


@pytest.mark.transports()
def test_a_transfer_keeps_its_memory_and_can_be_cancelled(host, block):
    client, target = block.lease.device.client, bytearray(8 * MIB)
    pause(host.process)
    first, second = client.read_async([(block, target)]), client.write_async([(block, b"x")])
    assert not first.wait(0.01) and select.select([first], [], [], 0)[0] == []
    with pytest.raises(BufferError):
        target.clear()
    second.cancel()
    block.close()
    host.process.send_signal(signal.SIGCONT)
    first.result()
    with pytest.raises(gpupool.Error, match="cancelled"), second:
        pass
    assert select.select([first, second], [], [], 0)[0] == [first, second]
    target.clear()
    assert host.api.stats().active_bytes == 0


def test_a_bad_piece_moves_nothing(block):
    client = block.lease.device.client
    with pytest.raises(gpupool.OutOfRangeError):
        client.write_async([(block, b"x"), (block, b"xy", 8 * MIB - 1)])
    with pytest.raises(TypeError, match="read-only"):
        client.read_async([(block, b"x")])
    assert block.read(1) == b"\0"


def test_a_failed_transfer_keeps_nothing_of_its_caller(host, client):
    def job():
        block = client.device().lease().alloc(MIB)
        pause(host.process)
        client_is_busy = client.write_async([(block, b"x")])
        transfer = client.write_async([(block, b"y")])
        transfer.cancel()
        host.process.send_signal(signal.SIGCONT)
        assert client_is_busy.wait(math.inf)
        with contextlib.suppress(gpupool.Error):
            transfer.result()
            pytest.fail("it was not cancelled")

    job()
    gc.collect()
    assert host.api.leases() == []
