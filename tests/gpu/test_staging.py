"""A direct copy's way between its connection and a GPU: pinned staging, or else a lane's slot."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.direct import call_frame, data_frames, on_direct_transports
from support.paths import MIB
from support.processes import wait_until
from support.trust import as_tenant, token_of, write_config
from support.wire import span

# A copy takes two buffers.
STAGING_BUFFERS = 16
PINNED_BLOCKS = {STAGING_BUFFERS * MIB: "staging", MIB: "lane"}


def stall_writes(daemon, direct, api, count, token=None):
    """Each keeps its buffers, and lacks its second MiB."""
    stalled = []
    for number in range(count):
        connection, block = direct(daemon, token), api.allocate(api.lease(), 2 * MIB)
        connection.send(call_frame("Write", ranges=[span(block)]))
        connection.send(data_frames(bytes([number + 1]) * MIB, is_last=False))
        stalled.append((connection, block))
    for _, block in stalled:
        wait_until(lambda: api.read(block, MIB - 1, 1) != b"\0")  # noqa: B023
    return stalled


def finish_writes(stalled):
    for number, (connection, block) in enumerate(stalled):
        connection.send(data_frames(b"\xff" * MIB))
        assert connection.result("Write").written_bytes == 2 * MIB
        assert connection.read(block, MIB - 1, 2) == bytes([number + 1, 255])


@pytest.mark.transports("socket")
@pytest.mark.parametrize("stalled_count", [0, STAGING_BUFFERS // 2], ids=["staged", "used_up"])
def test_copies_side_by_side_keep_their_bytes_apart(daemon, direct, stalled_count):
    """It runs on hardware too, where a buffer that was used again too soon would show."""
    stalled = stall_writes(daemon, direct, daemon.api, stalled_count)

    def go_and_come_back(connection, seed):
        data = random.Random(seed).randbytes(3 * MIB + seed)
        block = connection.allocate(daemon.api.lease(), len(data) + 2)
        connection.write(block, data, 1)
        return connection.read(block) == daemon.api.read(block) == b"\0" + data + b"\0"

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(go_and_come_back, [direct(daemon) for _ in range(4)], range(4)))
    finish_writes(stalled)


class Bus:
    """A fake GPU that logs its copies."""

    def __init__(self, fake, folder, *flags):
        self.log = folder / "copies"
        self.daemon = fake("t4", *flags, FAKE_CUDA_COPY_LOG=self.log)

    def ways_of(self, connection, api):
        """Where the host's side was in a write of two pieces and a bit, and in its read."""
        data = random.Random(4).randbytes(2 * MIB + 3)
        block = api.allocate(api.lease(), len(data))
        self.log.write_text("")
        connection.write(block, data)
        assert connection.read(block) == data
        copies = [line.split() for line in self.log.read_text().splitlines()]
        for direction in ("upload", "download"):
            assert sum(int(size) for way, size, _ in copies if way == direction) == len(data)
        return {PINNED_BLOCKS[int(pinned)] for *_, pinned in copies}


@on_direct_transports
def test_the_bytes_cross_the_bus_from_where_they_arrived(fake, folder, direct):
    bus = Bus(fake, folder)
    assert bus.ways_of(direct(bus.daemon), bus.daemon.api) == {"staging"}


@pytest.mark.transports("ring")
def test_without_staging_a_copy_takes_a_lane_until_some_comes_back(fake, folder, direct):
    bus = Bus(fake, folder)
    api, connection = bus.daemon.api, direct(bus.daemon)
    stalled = stall_writes(bus.daemon, direct, api, STAGING_BUFFERS // 2)
    assert bus.ways_of(connection, api) == {"lane"}
    stalled.pop()[0].close()
    wait_until(lambda: bus.ways_of(connection, api) == {"staging"}, timeout=20)
    finish_writes(stalled)


@pytest.mark.transports("ring")
def test_stalled_clients_leave_staging_to_another_tenant(fake, folder, direct):
    bus = Bus(fake, folder, "--config", write_config(folder / "config", {"ann": {}, "bob": {}}))
    ann, bob = as_tenant(bus.daemon, "ann"), as_tenant(bus.daemon, "bob")
    stalled = stall_writes(bus.daemon, direct, ann, STAGING_BUFFERS // 2, token_of("ann"))
    assert bus.ways_of(direct(bus.daemon, token_of("ann")), ann) == {"lane"}
    assert bus.ways_of(direct(bus.daemon, token_of("bob")), bob) == {"staging"}
    finish_writes(stalled)


@pytest.mark.transports("ring")
def test_the_next_piece_arrives_while_one_is_on_the_bus(fake, folder, direct):
    gate = folder / "gate"
    daemon = fake("t4", FAKE_CUDA_FAULTS=f"cuMemcpyHtoDAsync_v2:@{gate}:hold")
    connection, data = direct(daemon), random.Random(5).randbytes(2 * MIB)
    block = daemon.api.allocate(daemon.api.lease(), len(data))
    gate.touch()
    try:
        # The ring takes only a quarter of it.
        connection.send(call_frame("Write", ranges=[span(block)]) + data_frames(data))
        wait_until(gate.with_suffix(".held").exists)
    finally:
        gate.unlink()
    assert connection.result("Write").written_bytes == len(data)
    assert daemon.api.read(block) == data
