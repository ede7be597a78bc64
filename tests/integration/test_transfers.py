"""Write, Read, Fill and Copy."""

import queue
import random

import grpc
import pytest

from support.paths import MIB
from support.processes import wait_until
from support.wire import Api, lease_lost, refused, span


def test_scattered_ranges_travel_end_to_end(api):
    rng = random.Random(2)
    blocks = [api.allocate(api.lease(), 4 * MIB) for _ in range(2)]
    ranges = [span(blocks[i % 2], i * 1000, rng.randrange(1000)) for i in range(4096)]
    rng.shuffle(ranges)
    data = rng.randbytes(sum(r["size_bytes"] for r in ranges))
    assert api.Write([{}, {"ranges": ranges, "data": data}]).written_bytes == len(data)
    pieces = [piece.data for piece in api.Read(ranges=ranges)]
    assert b"".join(pieces) == data and max(map(len, pieces)) == MIB

    first = ranges[0]
    block = next(block for block in blocks if block.id == first["allocation_id"])
    assert api.read(block, first["offset"], first["size_bytes"]) == data[: first["size_bytes"]]


def test_fill_and_copy_touch_only_their_range(api):
    size = 40 * MIB + 3
    data = random.Random(3).randbytes(size)
    block = api.allocate(api.lease(), 2 * size + 2)
    api.write(block, data)
    api.Copy(source=span(block, 0, size), target=span(block, size + 1, size))
    api.Fill(range=span(block, 1, size - 2), value=0)
    api.Fill(range=span(block, 5, 2), value=255)
    middle = bytes(4) + b"\xff\xff" + bytes(size - 8)
    assert api.read(block) == data[:1] + middle + data[-1:] + b"\0" + data + b"\0"


def test_empty_transfers_succeed(api):
    end = span(api.allocate(api.lease(), 10), 10, 0)
    assert api.Write([]).written_bytes == api.Write([{"ranges": [end]}]).written_bytes == 0
    assert list(api.Read()) == list(api.Read(ranges=[end])) == []
    api.Fill(range=end)
    api.Copy(source=end, target=end)


def test_bad_ranges_are_refused_by_every_call(api):
    block, foreign = api.allocate(api.lease(), 1000), api.allocate(api.lease(), 1000)
    good = span(block, 0, 2)
    calls = [
        lambda bad: api.Write([{"ranges": [good, bad], "data": b"abcd"}]),
        lambda bad: list(api.Read(ranges=[good, bad])),
        lambda bad: api.Fill(range=bad, value=1),
        lambda bad: api.Copy(source=bad, target=good),
        lambda bad: api.Copy(source=good, target=bad),
    ]
    for call in calls:
        for offset, size in [(999, 2), (1001, 0), (2**64 - 1, 2), (2, 2**64 - 1), (2**32, 2)]:
            with refused("OUT_OF_RANGE", "which has 1000 bytes"):
                call(span(block, offset, size))
        for stranger in (0, 12345, foreign.id):
            with refused("NOT_FOUND", f"holds no allocation {stranger}"):
                call(good | {"allocation_id": stranger})
        with lease_lost():
            call(good | {"lease_id": 2**64 - 1})
    assert api.read(block) == api.read(foreign) == bytes(1000)


def test_nonsense_is_refused(api):
    block = api.allocate(api.lease(), 1000)
    cases = [
        (lambda: api.Write([{"ranges": [span(block, 0, 3)], "data": b"ab"}]), "total 3 bytes"),
        (lambda: api.Write([{"data": b"ab"}]), "total 0 bytes"),
        (lambda: api.Write([b"\x12\x09ab"]), "not a valid"),
        (lambda: list(api.Read(ranges=[span(block)] * 4097)), "4097 ranges"),
        (lambda: api.Fill(value=1), "lacks a range"),
        (lambda: api.Fill(range=span(block), value=256), "not a byte"),
        (lambda: api.Copy(target=span(block)), "lacks a range"),
        (lambda: api.Copy(source=span(block, 0, 2), target=span(block, 9, 3)), "source has 2"),
        (lambda: api.Copy(source=span(block, 0, 2), target=span(block, 1, 2)), "overlap"),
    ]
    for call, words in cases:
        with refused("INVALID_ARGUMENT", words):
            call()


def test_a_message_over_the_limit_is_told_the_limit(api):
    block = api.allocate(api.lease(), 9 * MIB)
    api.Write([{"ranges": [span(block, 0, 7 * MIB)], "data": b"x" * 7 * MIB}])
    with pytest.raises(grpc.RpcError, match="8388608") as caught:
        api.Write([{"ranges": [span(block)], "data": b"y" * 9 * MIB}])
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"
    assert api.read(block) == b"x" * 7 * MIB + bytes(2 * MIB)


def test_no_late_byte_reaches_the_next_owner(start):
    api = start(8 * MIB).api
    block = api.allocate(api.lease(), 8 * MIB)
    messages = queue.Queue()
    write = api.start("Write", iter(messages.get, None))
    messages.put({"ranges": [span(block, 0, 1)], "data": b"a"})
    wait_until(lambda: api.read(block, 0, 1) == b"a")

    api.ReleaseLease(lease_id=block.lease_ids[0])
    heir = api.allocate(api.lease(), 8 * MIB)
    messages.put({"ranges": [span(block, 1, 1)], "data": b"b"})
    messages.put(None)
    with lease_lost():
        write.result()
    assert api.read(heir, 0, 2) == bytes(2)


def test_a_read_never_returns_the_next_owners_bytes(start):
    daemon = start(256 * MIB)
    api = daemon.api
    block = api.allocate(api.lease(), 256 * MIB)
    api.Fill(range=span(block), value=1)
    pieces = Api(daemon.address).Read(ranges=[span(block)] * 100)
    next(pieces)
    api.free(block)
    api.Fill(range=span(api.allocate(api.lease(), 256 * MIB)), value=2)
    with refused("NOT_FOUND", "holds no allocation"):
        for piece in pieces:
            assert piece.data.count(1) == len(piece.data)


def test_streams_are_capped_and_others_are_still_served(host):
    api = host.api
    watches = [api.Watch() for _ in range(1024)]
    for watch in watches:
        next(watch)
    with refused("RESOURCE_EXHAUSTED", "1024 streams", "LIMIT_EXCEEDED"):
        api.Write([])
    assert api.allocate(api.lease(), 1).id

    watches.pop().cancel()
    wait_until(lambda: api.start("Write", iter([])).exception() is None)


def test_a_stalled_transfer_is_cancelled(host):
    messages = queue.Queue()
    write = host.api.start("Write", iter(messages.get, None))
    watch = host.api.Watch()
    next(watch)
    assert "no progress" in write.exception().details()
    assert watch.is_active()
    messages.put(None)


def test_a_compressed_message_is_not_inflated(host):
    block = host.api.allocate(host.api.lease(), 64 * MIB)
    request = {"ranges": [span(block)], "data": b"\1" * (64 * MIB)}
    with pytest.raises(grpc.RpcError):
        host.api.stub("Write")(iter([request]), compression=grpc.Compression.Gzip, timeout=60)
    assert host.api.read(block, 0, 1) == b"\0"


def test_a_later_message_wins_even_if_an_earlier_one_is_slow(fake):
    api = fake("t4", FAKE_CUDA_FAULTS="cuMemcpyHtoDAsync_v2:1:200ms").api
    block = api.allocate(api.lease(), 4)
    api.Write([{"ranges": [span(block, i, 2)], "data": b"%d" % i * 2} for i in range(3)])
    assert api.read(block) == b"0122"


def test_a_read_keeps_its_order_even_if_its_first_piece_is_slow(fake):
    api = fake("t4", FAKE_CUDA_FAULTS="cuMemcpyDtoHAsync_v2:1:200ms").api
    data = random.Random(4).randbytes(4 * MIB)
    api.write(block := api.allocate(api.lease(), len(data)), data)
    assert api.read(block) == data


def test_a_writer_that_has_gone_quiet_still_hears_of_a_failure(fake):
    api = fake("t4", FAKE_CUDA_FAULTS="cuMemcpyHtoDAsync_v2:1:1").api
    block = api.allocate(api.lease(), 1)
    messages = queue.Queue()
    messages.put({"ranges": [span(block)], "data": b"a"})
    assert "cuMemcpyHtoD" in api.start("Write", iter(messages.get, None)).exception().details()
    messages.put(None)
