"""LeaseService, and request ids."""

import signal
import time

import pytest

from support.paths import GIB, MIB
from support.processes import pause, wait_until
from support.wire import lease_lost, message, out_of_memory, refused


def test_a_lease_echoes_what_was_granted(api):
    reply = api.AcquireLease(labels={"job": "é", "a": ""})
    lease = reply.lease
    assert 0 < lease.id < 2**53 and lease.ttl.seconds == 15
    assert (lease.device, reply.instance_id) == (api.stats().uuid, api.ListDevices().instance_id)
    api.allocate(lease.id, 300)
    (listed,) = api.leases()
    assert dict(listed.labels) == {"job": "é", "a": ""}
    assert (listed.active_bytes, listed.requested_bytes, listed.allocation_count) == (512, 300, 1)


def test_bad_leases_are_refused(api):
    cases = [
        ({"ttl": {"nanos": 999_999_999}}, "from 1s to 24h"),
        ({"ttl": {"seconds": 86401}}, "from 1s to 24h"),
        ({"ttl": {"seconds": -5}}, "from 1s to 24h"),
        ({"ttl": {"seconds": 2**63 - 1}}, "from 1s to 24h"),
        ({"labels": {str(i): "" for i in range(17)}}, "17 labels"),
        ({"labels": {"k": "v" * 257}}, "257 bytes"),
        ({"labels": {"": "v"}}, "empty key"),
        ({"request_id": "r" * 65}, "65 bytes"),
    ]
    for fields, words in cases:
        with refused("INVALID_ARGUMENT", words):
            api.AcquireLease(**fields)
    assert api.leases() == []


def test_expiry_frees_all_and_is_final(api):
    lease = api.lease(2)
    blocks = api.Allocate(lease_id=lease, specs=[{"size_bytes": MIB}] * 3).allocations
    wait_until(lambda: api.stats().num_frees == 3)
    assert api.stats().active_bytes == 0
    assert api.RenewLeases(lease_ids=[lease]).lost_lease_ids == [lease]
    with lease_lost():
        api.allocate(lease, 1)
    with lease_lost():
        api.read(blocks[0])
    api.free(blocks[0])
    api.ReleaseLease(lease_id=lease)
    assert api.stats().num_frees == 3


def test_renewal_keeps_a_lease_past_its_ttl(api):
    kept, witness = api.lease(3), api.lease(4)

    def renew_and_look():
        assert api.RenewLeases(lease_ids=[7, kept]).lost_lease_ids == [7]
        return witness not in [lease.id for lease in api.leases()]

    wait_until(renew_and_look)


def test_a_broken_connection_ends_nothing(daemon):
    first = type(daemon.api)(daemon.address)
    block = first.allocate(first.lease(), 10)
    first.write(block, b"0123456789")
    first.channel.close()
    assert daemon.api.read(block) == b"0123456789"


def test_a_paused_daemon_does_not_count_the_pause(host):
    lease = host.api.lease(3)
    pause(host.process)
    time.sleep(3.5)  # The pause itself is what is being tested.
    host.process.send_signal(signal.SIGCONT)
    assert host.api.RenewLeases(lease_ids=[lease]).lost_lease_ids == []


def test_a_retried_lease_is_granted_once(api):
    def request(*pairs):
        parts = [{"request_id": "r"}, *({"labels": dict([pair])} for pair in pairs)]
        return b"".join(message("AcquireLeaseRequest")(**p).SerializeToString() for p in parts)

    first = api.stub("AcquireLease")(request(("a", "1"), ("b", "2")))
    assert api.stub("AcquireLease")(request(("b", "2"), ("a", "1"))) == first
    assert len(api.leases()) == 1
    with refused("INVALID_ARGUMENT", "other arguments"):
        api.AcquireLease(request_id="r")
    with refused("INVALID_ARGUMENT", "other arguments"):
        api.Allocate(request_id="r", lease_id=first.lease.id, specs=[{"size_bytes": 1}])


def test_a_retried_allocation_is_made_once_even_after_its_free(api):
    request = {"lease_id": api.lease(), "request_id": "r", "specs": [{"size_bytes": 512 * MIB}]}
    replies = [call.result() for call in [api.start("Allocate", request) for _ in range(20)]]
    api.free(replies[0].allocations[0])
    assert all(reply == api.Allocate(**request) for reply in replies)
    assert (api.stats().num_allocs, api.stats().active_bytes) == (1, 0)


def test_a_retried_refusal_counts_once(api):
    lease = api.lease()
    for _ in range(2):
        with out_of_memory():
            api.Allocate(lease_id=lease, request_id="r", specs=[{"size_bytes": 2 * GIB}])
    assert api.stats().num_oom == 1


def test_pages_of_leases_fit_a_stock_client(host):
    labels = {f"{i:0256}": "v" * 256 for i in range(16)}
    ids = [host.api.lease(labels=labels) for _ in range(600)]
    assert [lease.id for lease in host.api.leases(page_size=4096)] == sorted(ids)
    assert len(host.api.ListLeases(page_size=7).leases) == 7


@pytest.mark.parametrize("token", ["x", "-1", str(2**60)])
def test_a_foreign_page_token_is_refused(host, token):
    with refused("INVALID_ARGUMENT", "page_token"):
        host.api.ListLeases(page_token=token)
