"""Hold and names, on the wire."""

import grpc
import pytest

from support.paths import MIB
from support.processes import status_bytes, wait_until
from support.wire import TIMEOUT, lease_lost, message, refused, span

FAIL, WAIT, CREATE = 1, 2, 3


@pytest.fixture
def api(host):
    return host.api


def publish(api, name, data=b"x", lease=None, **fields):
    lease = lease or api.lease()
    assert api.OpenName(lease_id=lease, name=name, mode=CREATE).writer
    api.write(block := api.allocate(lease, len(data)), data)
    api.SealName(lease_id=lease, name=name, allocation_ids=[block.id], **fields)
    return block


def wait_for(api, name, mode):
    """A lease and its call, which the server has by the time that this returns."""
    lease = api.lease()
    call = api.start("OpenName", {"lease_id": lease, "name": name, "mode": mode})
    with refused("NOT_FOUND"):
        api.OpenName(lease_id=lease, name=name, mode=WAIT, max_wait={"nanos": 10**7})
    assert not call.done()
    return lease, call


def test_memory_stays_until_its_last_holder_has_gone_and_counts_once(api):
    first, second = api.lease(), api.lease()
    api.write(block := api.allocate(first, 1000), b"kept")
    for _ in range(2):
        held, _ = api.Hold(lease_id=second, allocation_ids=[block.id] * 2).allocations
    assert set(api.allocations()[0].lease_ids) == {first, second}
    assert [lease.active_bytes for lease in api.leases()] == [1024, 1024]
    assert (api.stats().active_bytes, api.stats().tenants[0].used_bytes) == (1024, 1024)
    api.ReleaseLease(lease_id=first)
    assert api.read(held, 0, 4) == b"kept" and api.stats().num_frees == 0
    api.free(held)
    assert api.stats().num_frees == 1
    assert api.read(api.allocate(second, 1000)) == bytes(1000)


def test_a_hold_is_all_or_none(api):
    owner = api.lease()
    ids = [api.allocate(owner, MIB).id for _ in range(2)]
    with refused("NOT_FOUND", "no allocation 1 "):
        api.Hold(lease_id=(second := api.lease(limit_bytes=MIB)), allocation_ids=[ids[0], 1])
    with refused("RESOURCE_EXHAUSTED", "the limit of lease", "QUOTA_EXCEEDED"):
        api.Hold(lease_id=second, allocation_ids=ids)
    assert api.allocations(lease_id=second) == []


def test_one_of_many_becomes_the_writer_and_the_rest_get_what_it_seals(api):
    leases = [api.lease() for _ in range(8)]
    calls = {i: api.start("OpenName", {"lease_id": i, "name": "m", "mode": CREATE}) for i in leases}
    (writer,) = wait_until(lambda: [lease for lease, call in calls.items() if call.done()])
    assert calls.pop(writer).result().writer
    publish(api, "m", b"weights", writer, metadata=b"\0meta", linger={})
    api.ReleaseLease(lease_id=writer)
    for call in calls.values():
        reply = call.result()
        assert (reply.writer, reply.metadata) == (False, b"\0meta")
        assert reply.allocations[0].sealed and api.read(reply.allocations[0]) == b"weights"
    assert api.stats().num_allocs == 1


@pytest.mark.parametrize("end", ["release", "expire", "abandon", "delete"])
def test_a_waiter_takes_over_from_nothing(api, end):
    writer = api.lease(1 if end == "expire" else 600)
    api.OpenName(lease_id=writer, name="m", mode=CREATE)
    half = api.allocate(writer, 100)
    _, reading = wait_for(api, "m", WAIT)
    gone, cancelled = wait_for(api, "m", CREATE)
    cancelled.cancel()
    api.DeleteName(name="m", writer_lease_id=gone)
    heir, call = wait_for(api, "m", CREATE) if end != "expire" else (api.lease(), None)
    {
        "release": lambda: api.ReleaseLease(lease_id=writer),
        "abandon": lambda: api.DeleteName(name="m", writer_lease_id=writer),
        "delete": lambda: api.DeleteName(name="m"),
        "expire": lambda: api.OpenName(lease_id=heir, name="m", mode=CREATE),
    }[end]()
    assert not call or call.result().writer
    with pytest.raises(grpc.RpcError, match=r"not the writer|no lease"):
        api.SealName(lease_id=writer, name="m", allocation_ids=[half.id])
    publish(api, "m", b"whole", heir)
    assert api.read(reading.result().allocations[0]) == b"whole"


def test_a_wait_ends_with_its_lease_and_with_the_daemon(host, api):
    lease, call = wait_for(api, "m", WAIT)
    api.ReleaseLease(lease_id=lease)
    with lease_lost():
        call.result()
    _, call = wait_for(api, "m", WAIT)
    host.process.terminate()
    with refused("UNAVAILABLE", "shutting down", "SHUTTING_DOWN"):
        call.result(TIMEOUT)


def test_sealed_memory_cannot_be_written_by_any_route(api):
    block = publish(api, "m", b"fixed")
    other = api.allocate(block.lease_ids[0], 5)
    api.DeleteName(name="m")
    for write in (
        lambda: api.write(block, b"other"),
        lambda: api.Fill(range=span(block), value=1),
        lambda: api.Copy(source=span(other), target=span(block)),
    ):
        with refused("FAILED_PRECONDITION", "sealed", "SEALED"):
            write()
    api.Copy(source=span(block), target=span(other))
    assert api.read(other) == b"fixed"


def test_a_name_lingers_only_once_nobody_holds_it(api):
    block = publish(api, "brief", linger={"nanos": 1})
    api.ReleaseLease(lease_id=publish(api, "usual").lease_ids[0])
    api.ReleaseLease(lease_id=publish(api, "kept", keep=True, linger={}).lease_ids[0])
    names = {name.name: name for name in api.ListNames().names}
    assert [name for name in names if names[name].HasField("expires_in")] == ["usual"]
    assert (names["usual"].linger.seconds, names["brief"].holder_count) == (3600, 1)
    api.free(block)
    pages = api.pages("ListNames", page_size=1)
    assert {name.name for page in pages for name in page.names} == {"usual", "kept"}
    assert {block.name for block in api.allocations()} == {"usual", "kept"}
    assert api.stats().active_bytes == 512


def test_a_refused_seal_changes_nothing_and_a_repeat_succeeds(api):
    taken = publish(api, "first")
    lease = taken.lease_ids[0]
    api.OpenName(lease_id=lease, name="m", mode=CREATE)
    block = api.allocate(lease, 1)
    for ids, fields, words in [
        ([block.id, block.id], {}, "listed twice"),
        ([block.id, taken.id], {}, 'belongs to the name "first"'),
        ([block.id, api.allocate(api.lease(), 1).id], {}, "holds no allocation"),
        ([block.id], {"metadata": bytes(2 * MIB + 1)}, "bytes of metadata"),
        ([block.id], {"linger": {"seconds": -1}}, "negative"),
    ]:
        with pytest.raises(grpc.RpcError, match=words.replace('"', ".*")):
            api.SealName(lease_id=lease, name="m", allocation_ids=ids, **fields)
        api.write(block, b"y")
    for _ in range(2):
        api.SealName(lease_id=lease, name="m", allocation_ids=[block.id])
    with refused("FAILED_PRECONDITION", "sealed already", "SEALED"):
        api.SealName(lease_id=lease, name="m")


def test_the_largest_name_fits_a_stock_clients_reply(api):
    lease = api.lease()
    spec = {"size_bytes": 1, "label": "x" * 256, "element_type": "y" * 256}
    ids = [b.id for b in api.Allocate(lease_id=lease, specs=[spec] * 4096).allocations]
    name = "n" * 512
    api.OpenName(lease_id=lease, name=name, mode=CREATE)
    with refused("INVALID_ARGUMENT", "together"):
        api.SealName(lease_id=lease, name=name, allocation_ids=ids, metadata=bytes(2 * MIB))
    api.SealName(lease_id=lease, name=name, allocation_ids=ids, metadata=bytes(MIB))
    assert [b.id for b in api.OpenName(lease_id=api.lease(), name=name).allocations] == ids


@pytest.mark.parametrize("fields", [{"name": ""}, {"name": "n" * 513}, {"name": "n", "mode": 9}])
def test_nonsense_is_refused(api, fields):
    with refused("INVALID_ARGUMENT"):
        api.OpenName(lease_id=api.lease(), **fields)


@pytest.mark.parametrize("method", ["OpenName", "Watch", "WatchMemoryStats"])
def test_a_waiting_call_does_not_keep_what_its_request_was_padded_with(launch, method):
    daemon = launch("--backend=host", ASAN_OPTIONS="quarantine_size_mb=1")
    api = daemon.api
    opening = message("OpenNameRequest")(lease_id=api.lease(), name="late", mode=WAIT)
    unknown_field = b"\xfa\x7f\x80\x80\x80\x02" + bytes(4 * MIB)
    calls = []
    for _ in range(64):
        if method == "OpenName":
            calls.append(api.start(method, opening.SerializeToString() + unknown_field))
            api.stub("GetMemoryStats")(unknown_field, timeout=TIMEOUT)
        else:
            calls.append(api.stub(method)(unknown_field, timeout=TIMEOUT))
            next(calls[-1])
    wait_until(lambda: status_bytes(daemon.process.pid, "RssAnon") < 128 * MIB, "the requests' end")
    assert all(call.cancel() for call in calls)
