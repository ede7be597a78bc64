"""Leases with a key or a token, and the tenants that an admin makes for them."""

import grpc
import pytest

from support.cache import StockCache
from support.map_socket import count_as_mapped
from support.paths import GIB, MIB
from support.processes import fake_driver, status_bytes, wait_until
from support.trust import as_tenant, reload, sha256, token_of, write_config
from support.wire import lease_lost, refused, span

TENANTS = {"root": {"role": "admin"}, "plain": {}}
CREATE, PINNED = 3, 2


def hash_of(guest):
    return bytes.fromhex(sha256(token_of(guest)))


def beyond_its_claim():
    return refused("RESOURCE_EXHAUSTED", "does not fit", "QUOTA_EXCEEDED")


def wrong_state(words):
    return refused("FAILED_PRECONDITION", words, "WRONG_STATE")


class Node:
    def __init__(self, daemon):
        self.daemon, self.root = daemon, as_tenant(daemon, "root")

    def claim(self, guest, size, tenant="team/1", **more):
        terms = {"tenant": tenant, "key": guest, "reserve_bytes": size, "external": True}
        return self.root.lease(token_sha256=hash_of(guest), **terms | more)

    def guest(self, name, size, **more):
        self.claim(name, size, **more)
        return as_tenant(self.daemon, name)


@pytest.fixture
def config(folder):
    return write_config(folder / "ini", TENANTS)


@pytest.fixture
def node(start, config):
    return Node(start(GIB, "--config", config))


def load(api, name, size, **terms):
    """Seals a name, and gives the lease that holds it and its block."""
    lease = api.lease()
    api.OpenName(lease_id=lease, name=name, mode=CREATE)
    block = api.allocate(lease, size, mappable=True)
    api.write(block, name.encode())
    api.SealName(lease_id=lease, name=name, allocation_ids=[block.id], **terms)
    return lease, block


def names_of(api):
    return sorted(name.name for name in api.ListNames().names)


def test_a_key_gives_the_same_lease_until_that_ends(api):
    terms = {"key": "job 7", "reserve_bytes": 600 * MIB}
    first = api.AcquireLease(labels={"try": "1"}, **terms).lease
    again = api.AcquireLease(labels={"try": "2"}, ttl={"seconds": 99}, **terms).lease
    assert (again.id, again.key, again.labels, again.ttl) == (
        first.id, "job 7", first.labels, first.ttl
    )  # fmt: skip
    assert (api.stats().promised_bytes, api.stats().leases_granted) == (600 * MIB, 1)
    for other in ({"reserve_bytes": 0}, {"external": True}, {"limit_bytes": 1}):
        with wrong_state('has the key "job 7", but another'):
            api.lease(**terms | other)
    with refused("INVALID_ARGUMENT", "cannot have a key"):
        api.lease(key="child", parent_lease_id=first.id)
    with refused("INVALID_ARGUMENT", "the key"):
        api.lease(key="k" * 257)
    api.ReleaseLease(lease_id=first.id)
    assert api.lease(**terms) != first.id


def test_racing_calls_with_one_key_share_a_lease(api):
    request = {"key": "k", "reserve_bytes": 600 * MIB}
    calls = [api.start("AcquireLease", request) for _ in range(16)]
    assert len({call.result().lease.id for call in calls}) == 1


def test_a_draining_daemon_lets_a_lease_be_adopted(api):
    lease = api.lease(key="k", reserve_bytes=2 * MIB)
    api.Drain(duration={"seconds": 600})
    assert api.lease(key="k", reserve_bytes=2 * MIB) == lease


def test_each_tenant_has_its_own_keys(node):
    assert as_tenant(node.daemon, "plain").lease(key="k") != node.root.lease(key="k")


def test_a_token_needs_a_daemon_with_tenants(api):
    with wrong_state("would bind nobody"):
        api.lease(reserve_bytes=MIB, token_sha256=hash_of("a"))


def test_bad_tokens_and_tenants_are_refused(node):
    plain = as_tenant(node.daemon, "plain")
    with refused("PERMISSION_DENIED", "only an admin"):
        plain.lease(reserve_bytes=MIB, token_sha256=hash_of("a"))
    with refused("PERMISSION_DENIED", "only an admin"):
        plain.lease(tenant="team/1")
    for terms in ({"reserve_bytes": 0, "external": False}, {"limit_bytes": GIB}):
        with refused("INVALID_ARGUMENT", "also its limit"):
            node.claim("a", MIB, **terms)
    with refused("INVALID_ARGUMENT", "instead of 32"):
        node.root.lease(reserve_bytes=MIB, token_sha256=b"short")
    for name in ('team/"', "t/" + "x" * 127):
        with refused("INVALID_ARGUMENT", "not a dynamic tenant's name"):
            node.claim("a", MIB, tenant=name)

    node.claim("a", MIB, limit_bytes=MIB)
    for terms in ({"tenant": "team/2"}, {"key": "second"}):
        with wrong_state("the token is in use"):
            node.claim("a", MIB, **terms)
    with wrong_state("another token"):
        node.claim("b", MIB, key="a")
    assert node.root.stats().promised_bytes == 2 * MIB


def test_a_guest_has_its_reservation_and_no_more(node):
    head = node.claim("a", 64 * MIB)
    guest = as_tenant(node.daemon, "a")
    listed = guest.ListDevices()
    assert (listed.tenant, listed.is_guest) == ("team/1", True)
    first, second = guest.lease(), guest.lease(possible_parent_ids=[node.root.lease()])
    assert {(each.id, each.parent_lease_id, each.limit_bytes) for each in guest.leases()} == {
        (head, 0, 64 * MIB), (first, head, 0), (second, head, 0)
    }  # fmt: skip
    node.root.free(node.root.allocate(node.root.lease(), 64 * MIB))  # Leaves it a hole to take.
    guest.allocate(first, 40 * MIB)
    assert guest.stats().allowance_bytes == 24 * MIB
    for spec in ({}, {"mappable": True}):
        with beyond_its_claim():
            guest.allocate(second, 26 * MIB, **spec)
    guest.allocate(second, 24 * MIB, mappable=True)
    with beyond_its_claim():
        guest.allocate(second, 1)
    with refused("PERMISSION_DENIED", "cannot have pinned memory"):
        guest.allocate(second, 1, heap=PINNED)
    with refused("PERMISSION_DENIED", "without reserve_bytes"):
        guest.lease(reserve_bytes=MIB)
    with refused("INVALID_ARGUMENT", "cannot have a key"):
        guest.lease(key="k")
    assert node.root.stats().active_bytes == 64 * MIB


def test_a_guest_cannot_act_on_its_tokens_lease(node):
    head = node.claim("a", 64 * MIB)
    guest = as_tenant(node.daemon, "a")
    guest.ReleaseLease(lease_id=head)
    assert guest.RenewLeases(lease_ids=[head]).lost_lease_ids == [head]
    with lease_lost():
        guest.ReportUsage(lease_id=head, measured_bytes=1)
    assert guest.lease(parent_lease_id=head)


def test_a_guest_finds_nothing_of_its_tenants_other_leases(node):
    guest, neighbour = node.guest("a", 64 * MIB), node.guest("b", 64 * MIB)
    own = guest.lease()
    theirs = neighbour.lease(labels={"secret": "yes"}, request_id="same")
    block = neighbour.allocate(theirs, MIB, mappable=True)
    with beyond_its_claim():
        neighbour.allocate(theirs, GIB)
    session = neighbour.OpenSession().session_id

    with lease_lost():
        guest.read(block)
    with lease_lost():
        guest.Fill(range=span(block), value=1)
    with lease_lost():
        guest.CreateMapTicket(lease_id=theirs, allocation_id=block.id)
    with lease_lost():
        guest.lease(parent_lease_id=node.claim("b", 64 * MIB))
    with refused("NOT_FOUND", "no allocation"):
        guest.Hold(lease_id=own, allocation_ids=[block.id])
    with refused("INVALID_ARGUMENT", "request_id"):
        guest.lease(labels={"secret": "yes"}, request_id="same")
    fence = {"session_id": session, "epoch": 9}
    assert guest.Fence(**fence).outcome != neighbour.Fence(**fence).outcome
    guest.ReleaseLease(lease_id=theirs)
    assert neighbour.read(block) == bytes(MIB)

    with pytest.raises(grpc.RpcError) as refusal:
        guest.allocate(own, GIB)
    seen = [guest.leases(), guest.allocations(), guest.ListEvents(), guest.GetPoolLayout()]
    seen += [guest.ListDevices(holder_count=5), refusal.value.details()]
    assert len(guest.ListEvents().events) == 1
    for secret in (theirs, block.id, "secret"):
        assert str(secret) not in str(seen)


def test_a_name_counts_once_against_the_guest_that_loaded_it(node):
    loader, reader = node.guest("a", 512 * MIB), node.guest("b", 8 * MIB)
    lease, _ = load(loader, "model", 500 * MIB, keep=True)
    assert [name.evictable for name in reader.ListNames().names] == [True]
    (block,) = reader.OpenName(lease_id=reader.lease(), name="model").allocations
    assert reader.read(block, size=5) == b"model"
    reader.allocate(reader.lease(), 8 * MIB)
    loader.ReleaseLease(lease_id=lease)
    with beyond_its_claim():
        loader.allocate(loader.lease(), 16 * MIB)

    stranger = node.guest("c", 8 * MIB, tenant="team/2")
    with refused("NOT_FOUND", "no name"):
        stranger.OpenName(lease_id=stranger.lease(), name="model")
    with refused("NOT_FOUND", "no allocation"):
        stranger.Hold(lease_id=stranger.lease(), allocation_ids=[block.id])

    with count_as_mapped(node.daemon, reader, block):
        node.root.ReleaseLease(lease_id=node.claim("a", 512 * MIB))
        assert node.root.stats().reservable_bytes == GIB - 516 * MIB
    for lease in node.root.leases():
        node.root.ReleaseLease(lease_id=lease.id)
    node.claim("d", GIB)
    assert names_of(node.root) == []


def test_a_guest_evicts_only_from_its_own_reservation(node):
    node.root.ReleaseLease(lease_id=load(node.root, "older", 64 * MIB, evictable=True)[0])
    assert all(StockCache(node.root).put([b"key"], [bytes(MIB)]))
    guest = node.guest("a", 64 * MIB)
    guest.ReleaseLease(lease_id=load(guest, "own", 64 * MIB)[0])
    guest.allocate(lease := guest.lease(), 64 * MIB)
    with beyond_its_claim():
        guest.allocate(lease, 2 * MIB)
    assert (names_of(node.root), node.root.stats().cache_entries) == (["older"], 1)


def test_holes_in_a_reservation_do_not_lead_out_of_it(node):
    assert all(StockCache(node.root).put([b"key"], [bytes(MIB)]))
    guest = node.guest("a", 32 * MIB)
    lease = guest.lease()
    blocks = [guest.allocate(lease, MIB) for _ in range(32)]
    for block in blocks[::2]:
        guest.free(block)
    with beyond_its_claim():
        guest.allocate(lease, 8 * MIB)
    assert node.root.stats().cache_entries == 1


def test_guests_share_their_tenants_cache(node):
    first, second = node.guest("a", MIB), node.guest("b", MIB)
    assert StockCache(first).put([b"k"], [b"v"]) == [True]
    assert StockCache(second).get([b"k"]) == [b"v"]
    assert StockCache(node.guest("c", MIB, tenant="team/2")).get([b"k"]) == [None]


def test_a_guest_sees_only_its_devices(launch, config):
    node = Node(launch("--config", config, **fake_driver("t4,t4,t4,t4")))
    guest = node.guest("a", GIB, device="1")
    neighbour = node.guest("b", GIB, device="2")
    load(neighbour, "elsewhere", MIB)
    assert guest.stats().allowance_bytes == GIB
    node.claim("a", GIB, device="3")
    assert [each.properties.index for each in guest.ListDevices().devices] == [1, 3]
    assert names_of(guest) == []
    for device in ("0", "2", node.root.GetDeviceProperties(device="2").properties.uuid):
        with refused("NOT_FOUND", "for this token"):
            guest.lease(device=device)
        with refused("NOT_FOUND", "for this token"):
            guest.DeleteName(device=device, name="elsewhere")
    watch = guest.WatchMemoryStats()
    assert {next(watch).stats.index for _ in range(2)} == {1, 3}
    watch.cancel()


def test_a_token_and_its_calls_end_with_its_lease(node):
    head = node.claim("a", 64 * MIB)
    guest = as_tenant(node.daemon, "a")
    guest.allocate(guest.lease(), MIB)
    next(watch := guest.WatchMemoryStats())
    node.root.ReleaseLease(lease_id=head)
    with refused("UNAUTHENTICATED"):
        guest.lease()
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        list(watch)
    wait_until(lambda: node.root.stats().reservable_bytes == GIB, "the memory")


def test_a_reload_spares_dynamic_tenants_and_locks_a_removed_ones_guests_out(node, config):
    dynamic, configured = node.guest("a", MIB), node.guest("b", MIB, tenant="plain")
    assert configured.lease()
    write_config(config, {"root": TENANTS["root"]})
    reload(node.daemon)
    assert dynamic.allocate(dynamic.lease(), 1)
    with refused("UNAUTHENTICATED"):
        configured.lease()


def test_keys_tokens_and_dynamic_tenants_outlast_a_restart(start, config, vault):
    node = Node(start(GIB, "--config", config, *vault.flags))
    head = node.claim("a", 64 * MIB)
    _, block = load(as_tenant(node.daemon, "a"), "model", 60 * MIB)
    node = Node(node.daemon.restart())
    guest = as_tenant(node.daemon, "a")
    assert guest.read(block, size=5) == b"model"
    with beyond_its_claim():
        guest.allocate(guest.lease(), 8 * MIB)
    assert node.claim("a", 64 * MIB) == head


@pytest.mark.large
def test_thousands_of_tenants_take_little_memory(launch, config):
    node = Node(launch("--backend=host", "--host-memory=8GiB", "--config", config))
    before = status_bytes(node.daemon.process.pid, "VmRSS")
    for number in range(2000):
        lease = node.claim(str(number), 4 * MIB if number == 1999 else MIB, tenant=f"n/{number}")
        if number < 1500:
            node.root.ReleaseLease(lease_id=lease)
    assert status_bytes(node.daemon.process.pid, "VmRSS") - before < 2000 * 32 * 1024
    listed = [tenant.tenant for tenant in node.root.stats().tenants]
    assert len(listed) == 256 and "n/1999" in listed and "n/0" not in listed
    assert [each.tenant for each in as_tenant(node.daemon, "1999").stats().tenants] == ["n/1999"]
