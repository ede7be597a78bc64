"""Large copies, which take several connections, and copies between two servers."""

import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpupool
from support.clients import connect
from support.paths import KIB, MIB
from support.patience import again
from support.processes import pause, wait_until
from support.proxy import REQUESTS, Proxy, shut
from support.python import check_python

HOST = ("--backend=host", "--host-memory=256MiB", "--metrics=127.0.0.1:0")
# A part has at least 4 MiB.
STRIPED = 8 * MIB + 1

needs_two_cpus = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2, reason="a copy has no more parts than there are CPUs"
)


@functools.cache
def noise():
    return random.Random(6).randbytes(20 * MIB)


def ended_calls(daemon, method):
    return daemon.sample(f'rpc_duration_seconds_count{{method="{method}"}}')


@needs_two_cpus
@pytest.mark.transports("socket", "tls")
def test_a_striped_copy_of_any_size_is_whole_and_counts_once(launch):
    daemon = launch(*HOST)
    sizes = [8 * MIB - 1, 8 * MIB, STRIPED, 13 * MIB - 7, 17 * MIB + 3]
    parts = sum(min(size // (4 * MIB), len(os.sched_getaffinity(0))) for size in sizes)
    with connect(daemon, timeout=60) as client:
        lease = client.device().lease()
        blocks = [lease.alloc(size + 4) for size in sizes]
        for block, size in zip(blocks, sizes, strict=True):
            block.write(noise()[:size], 3)
            is_whole = block.read(size, 1) == bytes(2) + noise()[: size - 2]
            assert is_whole, size
        stats = daemon.api.stats()
        assert stats.host_to_device_transfers == stats.device_to_host_transfers == len(sizes)
        assert stats.total_transferred_bytes == 2 * sum(sizes)
        assert ended_calls(daemon, "Write") == ended_calls(daemon, "Read") == parts
        for block, size in zip(blocks, sizes, strict=True):
            assert block.read(3, size + 1) == noise()[size - 2 : size] + b"\0"


def stall_one_part(link, block):
    """The library keeps a connection for each part that ran at once."""

    def has_two():
        again(block.write, bytes(STRIPED))
        return len(link.direct_requests()) >= 2

    wait_until(has_two)
    for each in link.direct_requests()[1:]:
        each.is_open.clear()
    return link.direct_requests()[1:]


@needs_two_cpus
@pytest.mark.transports("socket")
def test_a_part_whose_connection_breaks_is_sent_again(host):
    with Proxy(host) as link, gpupool.connect(link.address, timeout=60) as client:
        block, data = client.device().lease(ttl=600).alloc(STRIPED), noise()[:STRIPED]
        stalled = stall_one_part(link, block)
        with ThreadPoolExecutor(1) as thread:

            def is_held():
                writing = thread.submit(block.write, data)
                wait_until(lambda: writing.done() or link.held_bytes(REQUESTS) > MIB)
                return not writing.done() and writing

            writing = wait_until(is_held)
            for each in stalled:
                shut(each.source)
            writing.result()
        assert block.read() == data


@needs_two_cpus
@pytest.mark.transports("socket")
def test_a_part_that_times_out_fails_the_copy_and_never_lands_after_a_later_one(launch):
    daemon = launch(*HOST)
    with Proxy(daemon) as link, gpupool.connect(link.address, timeout=1) as client:
        block = again(again(again(client.device).lease, ttl=600).alloc, STRIPED)
        stalled = stall_one_part(link, block)
        with pytest.raises(gpupool.DeadlineExceededError):
            wait_until(lambda: block.write(b"\1" * STRIPED))
        again(block.write, noise()[:STRIPED])
        link.heal()
        wait_until(lambda: not set(stalled) & set(link.direct_requests()), "the late part")
        assert again(block.read) == noise()[:STRIPED]


@pytest.mark.transports()
def test_a_copy_between_servers_moves_just_its_range_and_counts_once(launch):
    first, second = launch(*HOST), launch(*HOST)
    servers = [first.library_address, second.library_address]
    with gpupool.connect(servers, tls_ca=first.ca, timeout=60) as client:
        here, there = (device.lease() for device in client.devices())
        source = here.alloc(20 * MIB)
        source.write(noise())
        sizes = [1, 64 * KIB + 1, 4 * MIB, 4 * MIB + 1, 19 * MIB + 5]
        for size in sizes:
            target = there.alloc(size + 4)
            target.copy_from(source[1 : size + 1], 3)
            is_whole = target.read() == bytes(3) + noise()[1 : size + 1] + b"\0"
            assert is_whole, size
        assert first.api.stats().total_transferred_bytes == 20 * MIB + sum(sizes)
        assert first.api.stats().device_to_host_transfers == len(sizes)
        assert second.api.stats().host_to_device_transfers == len(sizes)


@pytest.mark.transports("ring", "grpc")
def test_a_copy_between_servers_reads_ahead_and_names_the_end_that_fails(launch):
    first, second = launch(*HOST), launch(*HOST)
    with gpupool.connect([first.address, second.address], timeout=60) as client:
        here, there = (device.lease(ttl=600) for device in client.devices())
        source, target = here.alloc(16 * MIB), there.alloc(16 * MIB)
        pause(second.process)
        with ThreadPoolExecutor(1) as thread:
            copying = thread.submit(target.copy_from, source)
            try:
                wait_until(lambda: ended_calls(first, "Read") > 1, "a second read", timeout=20)
            finally:
                second.kill()
            with pytest.raises(gpupool.UnavailableError, match=second.address):
                copying.result()

        second.start()
        target = client.device(1).lease().alloc(16 * MIB)
        first.api.ReleaseLease(lease_id=here.id)
        with pytest.raises(gpupool.LeaseLostError, match=first.address):
            target.copy_from(source)


WITHOUT_THREADS = """
import ctypes, random, threading
data = random.Random(7).randbytes((9 << 20) + 1)
source, target = (device.lease().alloc(len(data)) for device in gpupool.connect().devices())

libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
assert not libc.pthread_attr_init(attributes)
assert not libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
assert not libc.pthread_setattr_default_np(attributes)
try:
    threading.Thread().start()
except RuntimeError:
    source.write(data)
    target.copy_from(source)
    print(target.read() == data)
"""


@pytest.mark.transports("socket")
def test_with_no_thread_to_be_had_the_caller_does_every_part(launch):
    first, second = launch(*HOST), launch(*HOST)
    servers = f"{first.library_address},{second.library_address}"
    assert check_python(WITHOUT_THREADS, first, GPUPOOL_SERVERS=servers) == "True\n"
