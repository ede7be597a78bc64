"""Direct writes and reads whose client stalls, whose memory goes, or whose daemon stops."""

import itertools
import random
import signal

import pytest

from support.direct import (
    DATA,
    IS_LAST,
    IS_PART,
    call_frame,
    data_frames,
    frame,
    on_direct_transports,
    turned_down,
)
from support.paths import MIB
from support.processes import wait_until
from support.wire import span

# More than the sockets' buffers take, so a client that reads nothing stalls its Read.
LARGE = 24 * MIB
OLD, NEW = b"\x11", b"\xee"
RUNNING, SUCCEEDED, FAILED = range(1, 4)


@pytest.fixture
def small(start):
    """It has room for just one large block."""
    return start(32 * MIB)


def filled(api, size, byte):
    block = api.allocate(api.lease(), size)
    assert api.read(block, 0, MIB) == api.read(block, size - MIB) == bytes(MIB)
    api.Fill(range=span(block), value=byte[0])
    return block


def hand_over(api, block):
    """Ends its lease, and gives its memory to a new owner."""
    api.ReleaseLease(lease_id=block.lease_ids[0])
    wait_until(lambda: api.stats().active_bytes == 0, "the memory to come back", timeout=20)
    return filled(api, block.size_bytes, NEW)


@on_direct_transports
def test_scattered_ranges_travel_in_frames_of_any_size(daemon, direct):
    api, connection, rng = daemon.api, direct(daemon), random.Random(2)
    blocks = [api.allocate(api.lease(), 4 * MIB) for _ in range(2)]
    ranges = [span(blocks[i % 2], i * 1000, rng.randrange(1000)) for i in range(4096)]
    rng.shuffle(ranges)
    data = rng.randbytes(sum(each["size_bytes"] for each in ranges))
    cuts = [0, 0, 1, 24, 16384, 16384, 16384 + MIB, len(data)]
    pieces = (frame(DATA, data[start:end]) for start, end in itertools.pairwise(cuts))
    stream = call_frame("Write", ranges=ranges) + b"".join(pieces) + frame(DATA, flags=IS_LAST)
    for at in range(60):
        connection.send(stream[at : at + 1])
    connection.send(stream[60:])
    assert connection.result("Write").written_bytes == len(data)
    assert b"".join(piece.data for piece in api.Read(ranges=ranges)) == data
    assert connection.call("Read", ranges=ranges, flags=IS_PART) == data

    for nothing in ([], [span(blocks[0], 4 * MIB, 0)]):
        assert connection.call("Write", ranges=nothing).written_bytes == 0
        assert connection.call("Read", ranges=nothing) == b""
    assert api.stats().total_transferred_bytes == 3 * len(data)


@on_direct_transports
def test_a_stalled_read_holds_no_memory_and_sees_nothing_of_the_next_owner(small, direct):
    block, connection = filled(small.api, LARGE, OLD), direct(small)
    before = small.api.stats().total_transferred_bytes
    connection.send(call_frame("Read", ranges=[span(block)]))
    wait_until(lambda: small.api.stats().total_transferred_bytes > before)
    successor = hand_over(small.api, block)

    status, _, data = connection.answer()
    assert status == "LEASE_LOST" and len(data) < LARGE
    assert set(data.rstrip(b"\0")) <= set(OLD)
    assert connection.read(successor, 0, 2) == 2 * NEW


@on_direct_transports
def test_a_stalled_write_holds_no_memory_and_spoils_nothing_of_the_next_owner(small, direct):
    api, connection = small.api, direct(small)
    block = api.allocate(api.lease(), LARGE)
    stream = call_frame("Write", ranges=[span(block, 0, 4 * MIB)]) + data_frames(OLD * 4 * MIB)
    stop = 3 * MIB // 2
    connection.send(stream[:stop])
    wait_until(lambda: api.read(block, 0, 1) == OLD)
    successor = hand_over(api, block)

    connection.send(stream[stop:])
    with turned_down("LEASE_LOST"):
        connection.result("Write")
    assert connection.read(successor, 0, 4 * MIB) == NEW * 4 * MIB


@pytest.mark.transports("ring")
def test_what_a_write_left_unfinished_is_zero_for_the_next_owner(small, direct):
    api, connection = small.api, direct(small)
    block = api.allocate(api.lease(), LARGE)
    connection.send(call_frame("Write", ranges=[span(block, 5)]))
    connection.send(data_frames(OLD * 2 * MIB, is_last=False)[:-1000])
    wait_until(lambda: api.read(block, MIB, 1) == OLD)
    connection.close()
    api.free(block)
    wait_until(lambda: api.stats().active_bytes == 0)
    assert direct(small).read(api.allocate(api.lease(), LARGE), 0, 3 * MIB) == bytes(3 * MIB)


@pytest.mark.transports("ring", "socket")
def test_a_fenced_write_is_answered_at_once_and_its_other_frames_are_skipped(daemon, direct):
    api, connection = daemon.api, direct(daemon)
    block, session = api.allocate(api.lease(), 3 * MIB), api.OpenSession().session_id
    connection.send(call_frame("Write", session=(session, 1), ranges=[span(block)]))
    connection.send(data_frames(OLD * MIB, is_last=False))
    wait_until(lambda: api.read(block, MIB - 1, 1) == OLD)
    assert api.Fence(session_id=session, epoch=1, wait=True).outcome == FAILED
    assert connection.answer().status == "CANCELLED"
    connection.send(data_frames(NEW * 2 * MIB))
    assert connection.read(block) == OLD * MIB + bytes(2 * MIB)


@pytest.mark.transports("socket")
def test_a_write_with_one_bad_range_or_too_few_bytes_says_what_landed(daemon, direct):
    connection = direct(daemon)
    block = daemon.api.allocate(daemon.api.lease(), 2 * MIB)
    with turned_down("OUT_OF_RANGE"):
        connection.call("Write", OLD * (2 * MIB + 1), ranges=[span(block), span(block, 2 * MIB, 1)])
    assert connection.read(block) == bytes(2 * MIB)

    landed = connection.call("Write", OLD * (MIB + 9), ranges=[span(block)]).written_bytes
    assert MIB <= landed <= MIB + 9
    assert connection.read(block) == OLD * landed + bytes(2 * MIB - landed)


@pytest.mark.transports("ring")
@pytest.mark.parametrize("hangs_up", [False, True], ids=["fenced", "gone"])
def test_a_write_in_a_hung_driver_ends_only_with_it_and_holds_up_no_other(
    fake, folder, direct, hangs_up
):
    gate = folder / "gate"
    daemon = fake("t4", FAKE_CUDA_FAULTS=f"cuMemcpyHtoDAsync_v2:@{gate}:hold")
    api, connection = daemon.api, direct(daemon)
    lease, session = api.lease(), api.OpenSession().session_id
    block, other = api.allocate(lease, 3 * MIB), api.allocate(lease, 4)
    gate.touch()
    try:
        connection.send(call_frame("Write", session=(session, 1), ranges=[span(block)]))
        connection.send(data_frames(OLD * 2 * MIB, is_last=False))
        wait_until(gate.with_suffix(".held").exists)
        if hangs_up:
            connection.close()
        assert api.Fence(session_id=session, epoch=1).outcome == RUNNING
        # Connections take the daemon's threads in turn, so one of these shares the writer's.
        for bystander in [direct(daemon) for _ in range(8)]:
            assert not bystander.call("RenewLeases", lease_ids=[lease]).lost_lease_ids
            assert bystander.read(other) == bytes(4)
        assert api.Fence(session_id=session, epoch=1).outcome == RUNNING
    finally:
        gate.unlink()
    assert api.Fence(session_id=session, epoch=1, wait=True).outcome == FAILED
    assert hangs_up or connection.answer().status == "CANCELLED"
    assert api.read(block) == OLD * MIB + bytes(2 * MIB)


@on_direct_transports
def test_a_daemon_that_stops_lets_a_write_finish_and_hangs_up_on_the_idle(host, direct):
    idle, writing = direct(host), direct(host)
    block = host.api.allocate(host.api.lease(), 4)
    writing.send(call_frame("Write", ranges=[span(block)]) + data_frames(b"ab", is_last=False))
    wait_until(lambda: idle.read(block) == b"ab\0\0")
    host.process.send_signal(signal.SIGINT)
    assert idle.is_hung_up_on()
    writing.send(data_frames(b"cd"))
    assert writing.result("Write").written_bytes == 4
    assert writing.is_hung_up_on() and host.process.wait(60) == 0
