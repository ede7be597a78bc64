"""How much RAM the host device's memory costs the daemon."""

import pytest

from support.paths import GIB, MIB
from support.processes import status_bytes, wait_until
from support.soak import IS_SANITIZED
from support.wire import span

pytestmark = pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer has memory of its own")

SIZE = 128 * MIB
# For the daemon's own buffers.
SLACK = 32 * MIB


@pytest.fixture
def start_host(launch):
    """Gives a daemon's API, a lease, and a function that tells how far its RAM has grown."""

    def start_host(size, *flags):
        daemon = launch("--backend=host", "--host-memory", size, *flags)
        before = status_bytes(daemon.process.pid, "RssAnon")
        return (
            daemon.api,
            daemon.api.lease(),
            lambda: status_bytes(daemon.process.pid, "RssAnon") - before,
        )

    return start_host


def filled(api, lease, size):
    block = api.allocate(lease, size)
    api.Fill(range=span(block), value=0xAB)
    return block


def write_bytes(api, block, offsets):
    api.Write([{"ranges": [span(block, at, 1) for at in offsets], "data": b"x" * len(offsets)}])


def renewed(api, lease, block):
    """The same memory once it has been freed and cleared, if the device has no other."""
    api.free(block)
    return api.allocate(lease, block.size_bytes)


def test_a_sparse_writer_costs_only_its_pages(start_host):
    api, lease, growth = start_host(GIB)
    block = api.allocate(lease, GIB)
    for round_ in range(3):
        write_bytes(api, block, range(round_ * MIB, GIB, 4 * MIB))
        assert growth() < SLACK
        block = renewed(api, lease, block)
        assert growth() < SLACK


def test_clearing_memory_that_was_only_read_costs_nothing(start_host):
    api, lease, growth = start_host(SIZE)
    block = api.allocate(lease, SIZE)
    assert api.read(block) == bytes(SIZE)
    # Each is the last byte of its page, and they are so many that all between them counts as dirty.
    write_bytes(api, block, range(MIB - 1, SIZE, MIB))
    block = renewed(api, lease, block)
    assert growth() < SLACK
    assert api.read(block).count(0) == SIZE


def test_freed_memory_keeps_its_ram_until_a_trim(start_host):
    api, lease, growth = start_host(SIZE)
    block = renewed(api, lease, filled(api, lease, SIZE))
    assert growth() > SIZE - SLACK
    assert api.read(block).count(0) == SIZE
    api.free(block)
    api.TrimPool()
    assert growth() < SLACK


def test_idle_memory_gives_its_ram_back(start_host):
    api, lease, growth = start_host(SIZE, "--idle-trim=100ms")
    block = filled(api, lease, SIZE)
    assert growth() > SIZE - SLACK
    api.free(block)
    wait_until(lambda: growth() < SLACK, "the idle trim")


def test_ram_stays_within_the_size_of_the_device(start_host):
    api, lease, growth = start_host(SIZE)
    # Small and large blocks lie at different addresses.
    for size in (SIZE, MIB, SIZE // 2):
        blocks = [filled(api, lease, size) for _ in range(SIZE // size)]
        assert growth() < SIZE + SLACK
        api.Free(lease_id=lease, allocation_ids=[block.id for block in blocks])
