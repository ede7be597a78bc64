"""Guests on the direct protocol and the map socket."""

import pytest

from support.cache import DirectCache, StockCache
from support.direct import call_frame, data_frames, on_direct_transports, turned_down
from support.map_socket import Refused, redeem, ticket_for
from support.paths import MIB
from support.processes import fake_driver
from support.trust import as_tenant, sha256, token_of, write_config
from support.wire import span


@pytest.fixture
def daemon(launch, folder):
    config = write_config(folder / "ini", {"root": {"role": "admin"}})
    return launch("--config", config, **fake_driver("t4,t4"))


def claim(daemon, guest, tenant="team/1"):
    token = bytes.fromhex(sha256(token_of(guest)))
    terms = {"device": "1", "tenant": tenant, "reserve_bytes": 64 * MIB, "token_sha256": token}
    return as_tenant(daemon, "root").lease(**terms)


@on_direct_transports
def test_a_guest_reaches_only_its_own(daemon, direct):
    claim(daemon, "a"), claim(daemon, "b"), claim(daemon, "c", "team/2")
    guest, neighbour = direct(daemon, token_of("a")), as_tenant(daemon, "b")
    assert guest.stats().index == 1
    with turned_down("NOT_FOUND", "for this token"):
        guest.call("GetMemoryStats", device="0")
    with turned_down("QUOTA_EXCEEDED"):
        guest.allocate(as_tenant(daemon, "a").lease(), 66 * MIB)

    StockCache(neighbour).put([b"ours"], [b"1"])
    StockCache(as_tenant(daemon, "c")).put([b"theirs"], [b"2"])
    assert DirectCache(guest).get([b"ours", b"theirs"]) == [b"1", None]

    block = neighbour.allocate(neighbour.lease(), MIB)
    guest.call("Free", lease_id=block.lease_ids[0], allocation_ids=[block.id])
    with turned_down("LEASE_LOST"):
        guest.call("Fill", range=span(block), value=1)
    with turned_down("LEASE_LOST"):
        guest.read(block)
    assert neighbour.read(block) == bytes(MIB)


@on_direct_transports
def test_open_connections_and_tickets_end_with_the_lease(daemon, direct):
    head, guest = claim(daemon, "a"), as_tenant(daemon, "a")
    ticket = ticket_for(guest, guest.allocate(guest.lease(), MIB, mappable=True))
    idle, putting = direct(daemon, token_of("a")), direct(daemon, token_of("a"))
    start = call_frame("PutValues", name_space="models", keys=[b"late"], sizes=[2 * MIB])
    putting.send(start + data_frames(bytes(MIB), is_last=False))
    idle.stats()

    as_tenant(daemon, "root").RevokeLease(lease_id=head)
    with turned_down("UNAUTHENTICATED"):
        idle.stats()
    with turned_down("UNAUTHENTICATED"):
        putting.result("PutValues")
    with pytest.raises(Refused, match="LEASE_LOST"):
        redeem(daemon, ticket)
