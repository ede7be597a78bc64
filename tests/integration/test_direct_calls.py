"""A direct call has the identity, the rights, the errors and the counts of gRPC's."""

import random
import struct

import grpc
import pytest

from support.cache import DirectCache
from support.direct import (
    CALL,
    CODES,
    FLAT_STATS,
    Refusal,
    call_frame,
    data_frames,
    frame,
    on_direct_transports,
    turned_down,
)
from support.paths import MIB
from support.processes import wait_until
from support.trust import as_tenant, events, reload, sha256, tls_flags, token_of, write_config
from support.wire import error_info, message, span

HOST = ("--backend=host", "--host-memory=64MiB", "--metrics=127.0.0.1:0", "--log-format=json")
TENANTS = {"ann": {"quota": "40MiB"}, "bob": {}, "eye": {"role": "observer"}}
RUNNING, SUCCEEDED, FAILED = range(1, 4)


@pytest.fixture
def config(folder):
    return write_config(folder / "config", TENANTS)


@pytest.fixture
def served(launch, config):
    return launch(*HOST, "--config", config)


def ended_calls(daemon, method):
    return daemon.sample(f'rpc_duration_seconds_count{{method="{method}"}}')


def refusal_by_grpc(api, method, data=b"", **fields):
    with pytest.raises(grpc.RpcError) as caught:
        if method == "Write":
            api.Write([{"data": data, **fields}])
        elif method == "Read":
            list(api.Read(**fields))
        else:
            getattr(api, method)(**fields)
    return error_info(caught.value).reason, caught.value.details()


@on_direct_transports
def test_every_call_works_and_is_counted(served, direct, transport):
    api, ann = as_tenant(served, "ann"), direct(served, token_of("ann"))
    assert (ann.ring is not None) == (transport == "ring")
    assert ann.calls == sum(1 << code for code in (*CODES.values(), FLAT_STATS))
    lease, data = api.lease(), random.Random(1).randbytes(3 * MIB + 5)
    block = ann.allocate(lease, len(data))
    ann.write(block, data)
    ann.call("Fill", range=span(block, 1, 2), value=7)
    ann.call("Copy", source=span(block, 0, 4), target=span(block, 4, 4))
    assert ann.read(block) == (data[:1] + b"\7\7" + data[3:4]) * 2 + data[8:]
    assert ann.call("RenewLeases", lease_ids=[lease, lease + 1]).lost_lease_ids == [lease + 1]
    assert ann.call("OpenSession").session_id
    ann.call("Free", lease_id=lease, allocation_ids=[block.id])

    stats = ann.stats()
    assert (stats.host_to_device_transfers, stats.device_to_host_transfers) == (1, 1)
    assert (stats.total_transferred_bytes, stats.num_frees) == (2 * len(data), 1)
    cache = DirectCache(ann)
    assert cache.put([b"k"], [b"v"]) == cache.contains([b"k"]) == [True]
    assert (cache.get([b"k"]), cache.delete([b"k"])) == ([b"v"], [True])
    assert {method: ended_calls(served, method) for method in CODES} == dict.fromkeys(CODES, 1)
    assert served.sample("direct_calls_total") == len(CODES)
    assert served.sample('connections{protocol="direct"}') == 1
    assert served.sample("direct_rings") == (transport == "ring")
    ann.close()
    wait_until(lambda: served.sample('connections{protocol="direct"}') == 0)
    wait_until(lambda: served.sample("direct_rings") == 0)


@pytest.mark.transports("ring")
def test_flat_statistics_have_each_counter_at_its_fields_number(served, direct):
    api, ann = as_tenant(served, "ann"), direct(served, token_of("ann"))
    api.write(api.allocate(api.lease(), 1000), b"abc")
    ann.send(frame(CALL, code=FLAT_STATS))
    flat = [value for (value,) in struct.iter_unpack("<Q", ann.answer().body)]
    # These follow the rest of the machine.
    drifting = ("device_free_bytes",)
    wanted = {
        field.number: value
        for field, value in api.stats().ListFields()
        if field.type == field.TYPE_UINT64 and field.name not in drifting
    }
    assert len(wanted) > 12 and {number: flat[number] for number in wanted} == wanted


@pytest.mark.transports("socket")
def test_each_refusal_is_the_one_that_grpc_gives(served, direct):
    ann, bob = as_tenant(served, "ann"), as_tenant(served, "bob")
    lease, own = ann.lease(), bob.lease()
    block, sealed, bobs = ann.allocate(lease, 8), ann.allocate(lease, 8), bob.allocate(own, 8)
    ann.write(block, b"original")
    ann.OpenName(lease_id=lease, name="n", mode="OPEN_MODE_CREATE")
    ann.SealName(lease_id=lease, name="n", allocation_ids=[sealed.id])

    def touching(target, other):
        return [
            ("Write", {"ranges": [target], "data": bytes(target["size_bytes"])}),
            ("Fill", {"range": target}),
            ("Copy", {"target": target, "source": span(other, 0, target["size_bytes"])}),
            ("Read", {"ranges": [target]}),
            ("Copy", {"source": target, "target": span(other, 0, target["size_bytes"])}),
        ]

    def allocating(lease, size):
        return [("Allocate", {"lease_id": lease, "specs": [{"size_bytes": size}]})]

    free = {"lease_id": lease, "allocation_ids": [block.id]}
    anns = touching(span(block), bobs) + allocating(lease, 1)
    cases = [
        (
            "eye",
            "PERMISSION_DENIED",
            [*anns, ("Free", free), ("RenewLeases", {"lease_ids": [lease]})],
        ),
        ("bob", "LEASE_LOST", anns),
        ("bob", "NOT_FOUND", touching(span(block) | {"lease_id": own}, bobs)),
        ("ann", "OUT_OF_RANGE", touching(span(block, 7, 2), block)),
        ("ann", "OUT_OF_RANGE", touching(span(block, 2**64 - 1, 2), block)),
        ("ann", "SEALED", touching(span(sealed), block)[:3]),
        ("ann", "QUOTA_EXCEEDED", allocating(lease, 48 * MIB)),
        ("bob", "OUT_OF_MEMORY", allocating(own, 128 * MIB)),
        ("ann", "INVALID_ARGUMENT", [("Allocate", {"lease_id": lease})]),
        ("eye", "NOT_FOUND", [("GetMemoryStats", {"device": "9"})]),
    ]
    for tenant, status, calls in cases:
        api, connection = as_tenant(served, tenant), direct(served, token_of(tenant))
        for method, fields in calls:
            errors = f'rpc_errors_total{{method="{method}",reason="{status}"}}'
            before = served.sample(errors)
            with pytest.raises(Refusal) as caught:
                connection.call(method, **fields)
            assert served.sample(errors) == before + 1, (method, caught.value)
            assert caught.value.args == refusal_by_grpc(api, method, **fields)
            wait_until(lambda: served.sample(errors) == before + 2)  # noqa: B023

    as_bob = direct(served, token_of("bob"))
    as_bob.call("Free", **free)
    assert as_bob.call("RenewLeases", lease_ids=[lease]).lost_lease_ids == [lease]
    assert (ann.read(block), ann.read(sealed), bob.read(bobs)) == (b"original", bytes(8), bytes(8))
    assert events(served, "call_refused")[0]["tenant"] == "eye"
    assert served.sample("direct_bad_frames_total") == 0


@on_direct_transports
def test_a_stranger_is_sent_to_grpc_with_no_ring(served, direct):
    for token in (None, "wrong", token_of("ann")[:-1], token_of("ann") + "\0"):
        stranger = direct(served, token)
        assert (stranger.calls, stranger.ring) == (0, None) and stranger.is_hung_up_on()
    assert served.sample('connections_refused_total{protocol="grpc"}') == 3
    assert "token" in wait_until(lambda: events(served, "connection_refused"))[0]["reason"]
    assert "secret-of" not in served.log


@pytest.mark.transports("tls")
def test_a_certificate_names_its_tenant(launch, folder, certified, direct):
    authority, pair = certified
    config = write_config(folder / "config", {"ann": {"certificate_name": "ann"}, "bob": {}})
    daemon = launch(*HOST, "--config", config, *tls_flags(pair, authority.cert))
    daemon.library_address, daemon.ca = daemon.tcp_address, authority.cert
    ann = direct(daemon, pair=authority.issue("ann"))
    leases = [as_tenant(daemon, name).lease() for name in ("ann", "bob")]
    assert ann.call("RenewLeases", lease_ids=leases).lost_lease_ids == leases[1:]
    assert direct(daemon, pair=authority.issue("nobody")).calls == 0

    write_config(config, {"ann": {}})
    reload(daemon)
    assert ann.is_hung_up_on()


@pytest.mark.transports("ring")
def test_a_fence_tells_what_a_call_did_and_keeps_late_ones_out(served, direct):
    api, ann = as_tenant(served, "ann"), direct(served, token_of("ann"))
    request = {"lease_id": api.lease(), "specs": [{"size_bytes": 4}]}
    session = ann.call("OpenSession").session_id
    reply = ann.call("Allocate", session=(session, 1), **request)
    verdict = api.Fence(session_id=session, epoch=1)
    assert verdict.outcome == SUCCEEDED
    assert message("AllocateResponse").FromString(verdict.reply) == reply

    (block,) = reply.allocations
    assert api.Fence(session_id=session, epoch=3).outcome == FAILED
    for epoch in (0, 1, 2, 3):
        with turned_down("CANCELLED", f"past epoch {epoch}"):
            ann.call("Write", b"late", session=(session, epoch), ranges=[span(block)])
    assert (api.read(block), served.sample("fenced_calls_total")) == (bytes(4), 4)
    with turned_down("CANCELLED"):
        direct(served, token_of("bob")).call("GetMemoryStats", session=(session, 9))

    ann.call("Write", b"next", session=(session, 4), ranges=[span(block)])
    verdict = api.Fence(session_id=session, epoch=4)
    assert message("WriteResponse").FromString(verdict.reply).written_bytes == 4


@pytest.mark.transports("ring", "tls")
def test_a_reload_cuts_off_the_calls_and_connections_that_lost_their_right(launch, folder, direct):
    changes = {"withdrawn": {"token_sha256": sha256("new")}, "lowered": {"role": "observer"}}
    names = (*changes, "kept")
    config = write_config(folder / "config", {name: {} for name in names})
    daemon = launch(*HOST, "--config", config)
    idle, writing, blocks = {}, {}, {}
    for name in names:
        idle[name], writing[name] = (direct(daemon, token_of(name)) for _ in range(2))
        blocks[name] = idle[name].allocate(as_tenant(daemon, name).lease(), 4)
        writing[name].send(call_frame("Write", ranges=[span(blocks[name])]))
        writing[name].send(data_frames(b"ab", is_last=False))
        wait_until(lambda: idle[name].read(blocks[name]) == b"ab\0\0")  # noqa: B023

    write_config(config, changes | {"kept": {}})
    reload(daemon)
    assert writing["withdrawn"].answer().status == "UNAUTHENTICATED"
    assert writing["lowered"].answer().status == "PERMISSION_DENIED"
    for name in ("lowered", "kept"):
        writing[name].send(data_frames(b"cd"))
    assert writing["kept"].result("Write").written_bytes == 4
    assert idle["withdrawn"].is_hung_up_on() and writing["withdrawn"].is_hung_up_on()
    with turned_down("PERMISSION_DENIED"):
        writing["lowered"].read(blocks["lowered"])
    assert idle["lowered"].stats().total_transferred_bytes

    write_config(config, {name: {} for name in names})
    reload(daemon)
    assert idle["lowered"].read(blocks["lowered"]) == b"ab\0\0"
    assert idle["kept"].read(blocks["kept"]) == b"abcd"


@pytest.mark.transports("socket")
def test_a_token_that_goes_to_another_tenant_does_not_take_its_connection_along(
    served, config, direct
):
    api, ann = as_tenant(served, "ann"), direct(served, token_of("ann"))
    block = ann.allocate(api.lease(), 4)
    tokens = {"ann": sha256("new"), "bob": sha256(token_of("ann"))}
    write_config(config, {name: {"token_sha256": token} for name, token in tokens.items()})
    reload(served)
    with pytest.raises(ConnectionError):
        ann.read(block)
