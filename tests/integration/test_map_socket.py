"""Tickets, the map socket's protocol, and what may be wrapped."""

import contextlib
import mmap
import os
import resource
import signal
import socket
import stat

import pytest

from support import map_socket
from support.map_socket import (
    F_SEAL_GROW,
    F_SEAL_SHRINK,
    F_SEAL_WRITE,
    Refused,
    count_as_mapped,
    memfd,
    redeem,
    ticket_for,
)
from support.paths import GIB, MIB
from support.processes import pause, wait_until
from support.wire import message, out_of_memory, refused


@pytest.fixture
def block(host):
    return host.api.allocate(host.api.lease(), 100, mappable=True)


def descriptors_of(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))


def wrap(daemon, lease, descriptors, size):
    ticket = daemon.api.CreateMapTicket(lease_id=lease, wrap={"size_bytes": size}).ticket
    link, reply, _ = redeem(daemon, ticket, descriptors)
    link.close()
    return reply.allocation_id


def test_a_ticket_gives_whole_zeroed_granules_that_cannot_be_resized(host, block):
    host.api.write(block, b"hello")
    link, reply, descriptor = redeem(host, ticket_for(host.api, block))
    with link, open(descriptor, "r+b") as file:
        assert (reply.size_bytes, reply.gpu, block.active_bytes) == (2 * MIB, "", 2 * MIB)
        assert mmap.mmap(descriptor, 0)[:] == b"hello".ljust(2 * MIB, b"\0")
        for size in (0, 4 * MIB):
            with pytest.raises(PermissionError):
                file.truncate(size)
    assert stat.S_IMODE(os.stat(host.folder / "sock.map").st_mode) == 0o660


def test_wrong_reused_and_expired_tickets_are_refused(host, block):
    used, good = ticket_for(host.api, block), ticket_for(host.api, block)
    redeem(host, used)[0].close()
    expired = ticket_for(host.api, block, ttl={"nanos": 1})
    for ticket in (used, expired, b"", good[:-1], bytes([good[0] ^ 1]) + good[1:]):
        with pytest.raises(Refused, match="PERMISSION_DENIED: the ticket is wrong, was used"):
            redeem(host, ticket)
    with pytest.raises(Refused, match=r"UNSUPPORTED.*version 1, not 2"):
        redeem(host, good, version=2)
    host.api.free(block)
    with pytest.raises(Refused, match="NOT_FOUND"):
        redeem(host, good)


def test_bad_requests_and_silence_cost_no_descriptor(host, block):
    before = descriptors_of(host)
    with memfd(10) as own:
        for packet, descriptors in [(b"\xff", []), (bytes(5000), [own]), (b"\x08\x01", [own] * 9)]:
            with pytest.raises(Refused, match="INVALID_ARGUMENT"):
                map_socket.exchange(host, packet, descriptors)
        with pytest.raises(Refused, match="one to map without"):
            redeem(host, ticket_for(host.api, block), [own])
    silent = [map_socket.connect(host) for _ in range(400)]
    count_as_mapped(host, host.api, block).close()
    assert silent[0].recv(1) == b""
    for link in silent:
        link.close()
    wait_until(lambda: descriptors_of(host) <= before, "the descriptors")


def test_silent_connections_give_way_to_a_lowered_descriptor_limit(host, block):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(map_socket.connect(host)) for _ in range(40)]
        # Connections are accepted in order, so the daemon has them all after this.
        count_as_mapped(host, host.api, block).close()
        wait_until(lambda: not host.api.ListAllocations().allocations[0].mappings, "its end")
        resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        silent[0].settimeout(5)
        assert silent[0].recv(1) == b""


def test_only_mappable_memory_that_the_lease_holds_gets_a_ticket(host, block):
    api, lease = host.api, block.lease_ids[0]
    with refused("FAILED_PRECONDITION", "not made mappable", "NOT_MAPPABLE"):
        ticket_for(api, api.allocate(lease, 100))
    with refused("NOT_FOUND", "holds no allocation"):
        api.CreateMapTicket(lease_id=api.lease(), allocation_id=block.id)
    for fields in ({}, {"allocation_id": block.id, "ttl": {"seconds": 61}}, {"wrap": {}}):
        with refused("INVALID_ARGUMENT"):
            api.CreateMapTicket(lease_id=lease, **fields)


def test_what_a_gpu_cannot_export_is_refused(fake):
    api = fake("t4", FAKE_CUDA_MODE="no-export").api
    for heap in (1, 3, 4):
        with refused("FAILED_PRECONDITION", "cannot share", "NOT_MAPPABLE"):
            api.allocate(api.lease(), 1, heap=heap, mappable=True)
    cal = api.GetMemoryStats().cal
    assert (cal.avail_direct_heap, cal.avail_cached_remote_shared_heap) == (0, 1024)


def test_a_memfd_that_could_fault_the_daemon_is_refused(host, tmp_path):
    lease = host.api.lease()
    for size, seals, words in [
        (MIB, F_SEAL_GROW, "could shrink"),
        (MIB - 1, F_SEAL_SHRINK, "has 1048575 bytes"),
        (MIB, F_SEAL_SHRINK | F_SEAL_WRITE, "for reading and writing"),
    ]:
        with memfd(size, seals) as own, pytest.raises(Refused, match=words):
            wrap(host, lease, [own], MIB)
    with open(tmp_path / "file", "w+b") as file, pytest.raises(Refused, match="INVALID_ARG"):
        wrap(host, lease, [file.fileno()], 1)
    assert host.api.stats().wrapped_allocs == 0


def test_wrapped_memory_ends_with_its_lease_and_is_listed(host):
    lease = host.api.lease()
    with memfd(4 * GIB) as own:
        wrap(host, lease, [own], 4 * GIB)
    (block,) = host.api.allocations()
    assert (block.wrapped, block.active_bytes, host.api.stats().available_bytes) == (True, 0, GIB)
    host.api.ReleaseLease(lease_id=lease)
    assert host.api.stats().wrapped_bytes == 0


def test_the_largest_mappable_block_is_a_promise_and_comes_out_of_the_cache(api):
    lease = api.lease()
    blocks = [api.allocate(lease, 64 * MIB) for _ in range(16)]
    for block in blocks[::2]:
        api.free(block)
    for _ in range(3):
        largest = api.stats().largest_mappable_bytes
        assert largest == 512 * MIB == api.GetMemoryStats().cal.largest_block_direct_heap * MIB
        with out_of_memory("the largest mappable block is 512MiB"):
            api.allocate(lease, largest + 1, mappable=True)
        api.free(api.allocate(lease, largest, mappable=True))


def test_a_batch_with_mappable_blocks_is_all_or_none(api):
    specs = [{"size_bytes": 300 * MIB, "mappable": at != 1} for at in range(3)]
    with out_of_memory():
        api.Allocate(lease_id=api.lease(), specs=[*specs, {"size_bytes": 124 * MIB + 1}])
    api.Allocate(lease_id=api.lease(), specs=specs)
    pages = list(api.pages("GetPoolLayout", page_size=7))
    assert sum(e.size_bytes for page in pages for e in page.extents) == api.stats().reserved_bytes
    assert sum(b.size_bytes for page in pages for b in page.blocks) == 900 * MIB


def test_mappable_blocks_leave_descriptors_for_other_clients(host):
    resource.prlimit(host.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    with refused("RESOURCE_EXHAUSTED", "descriptors left", "LIMIT_EXCEEDED"):
        host.api.Allocate(
            lease_id=host.api.lease(), specs=[{"size_bytes": 1, "mappable": True}] * 128
        )
    assert host.json("stats")["devices"][0]["active_bytes"] == 0


def test_revoke_reports_what_is_still_mapped_and_by_whom(host):
    api = host.api
    parent = api.lease()
    children = [api.lease(parent_lease_id=parent, labels={"rank": str(n)}) for n in range(2)]
    block = api.allocate(children[0], 3 * MIB, mappable=True)
    (held,) = api.Hold(lease_id=children[1], allocation_ids=[block.id]).allocations
    with count_as_mapped(host, api, block), count_as_mapped(host, api, held):
        reply = api.RevokeLease(lease_id=parent)
        assert (reply.mapped_bytes, reply.mapping_count) == (4 * MIB, 2)
        assert {m.labels["rank"]: m.lease_id for m in reply.mappings} == dict(
            zip("01", children, strict=True)
        )
        assert api.stats().orphaned_bytes == 4 * MIB
    assert "revoked" in api.ListEvents().events[0].message
    with refused("NOT_FOUND", "no lease", "LEASE_LOST"):
        api.RevokeLease(lease_id=parent)


@pytest.mark.parametrize("extra", [b"", b"x"])
def test_a_further_packet_cannot_keep_a_mapping_for_good(host, block, extra):
    with count_as_mapped(host, host.api, block) as link, pytest.raises(BrokenPipeError):
        socket.send_fds(link, [extra], [link.fileno()])

    request = message("MapRequest")(version=1, ticket=ticket_for(host.api, block))
    with map_socket.connect(host) as link:
        pause(host.process)
        link.send(request.SerializeToString())
        link.send(extra)
        socket.send_fds(link, [extra], [link.fileno()])
        host.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(ConnectionResetError):
            assert b"only one request" in link.recv(4096)
    host.api.free(block)
    assert host.api.stats().active_bytes == 0
