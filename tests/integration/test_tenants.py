"""What tenants cannot see, use or take of each other's."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.map_socket import Refused, count_as_mapped, redeem, ticket_for
from support.paths import GIB, MIB
from support.processes import wait_until
from support.trust import as_tenant, reload, token_of, write_config
from support.wire import METHODS, message, out_of_memory, refused, span

SECRET = "blues-secret"
QUOTA = 64 * MIB
TENANTS = {
    "red": {"quota": QUOTA},
    "blue": {},
    "green": {},
    "ops": {"role": "admin"},
    "eyes": {"role": "observer"},
}


@pytest.fixture
def config(folder):
    return write_config(folder / "gpupoold.ini", TENANTS)


@pytest.fixture
def shared(launch, config):
    flags = ("--config", config, "--metrics", "127.0.0.1:0")
    return launch("--backend", "host", "--host-memory", "1GiB", *flags)


def over_quota(words=""):
    return refused("RESOURCE_EXHAUSTED", words, "QUOTA_EXCEEDED")


def outcome(api, rpc, fields):
    """All that the caller learns."""
    try:
        call = getattr(api, rpc)
        reply = call([fields]) if METHODS[rpc].client_streaming else call(**fields)
        if METHODS[rpc].server_streaming:
            reply, _ = next(reply), reply.cancel()
        return "OK", str(reply)
    except grpc.RpcError as error:
        return error.code().name, error.details()


def test_no_rpc_reaches_or_reveals_what_is_another_tenants(shared):
    blue, green = as_tenant(shared, "blue"), as_tenant(shared, "green")
    lease = blue.lease(labels={"job": SECRET}, reserve_bytes=MIB, request_id="same")
    block = blue.allocate(lease, 600 * MIB, label=SECRET, mappable=True)
    blue.write(block, SECRET.encode())
    named = blue.allocate(lease, 1, label=SECRET)
    for name in ("sealed", "draft", SECRET):
        blue.OpenName(lease_id=lease, name=name, mode=3)
    blue.SealName(
        lease_id=lease, name="sealed", allocation_ids=[named.id], metadata=SECRET.encode()
    )
    with out_of_memory(SECRET):
        blue.allocate(lease, GIB)
    keys = {"name_space": "cache", "keys": [b"key"]}
    blue.PutValues([keys | {"sizes": [len(SECRET)], "data": SECRET.encode()}])
    before = [str(blue.allocations()), str(blue.ListNames()), str(blue.ListNamespaces())]
    fence = {"session_id": blue.OpenSession().session_id, "epoch": 1}

    own = green.lease(request_id="same")
    mine = span(green.allocate(own, 100))
    green.OpenName(lease_id=own, name="mine", mode=3)
    ranges = [span(block, 0, 100), span(block, 0, 100) | {"lease_id": own}]
    spec = [{"size_bytes": GIB}]
    tries = {
        "AcquireLease": {
            "NOT_FOUND": [{"parent_lease_id": lease}, {"possible_parent_ids": [lease]}],
            "PERMISSION_DENIED": [{"tenant": "blue"}, {"tenant": "nobody"}],
            "RESOURCE_EXHAUSTED": [{"reserve_bytes": GIB}],
        },
        "Allocate": {
            "NOT_FOUND": [{"lease_id": lease, "specs": spec}],
            "RESOURCE_EXHAUSTED": [{"lease_id": own, "specs": spec}],
        },
        "Hold": {
            "NOT_FOUND": [{"lease_id": i, "allocation_ids": [block.id]} for i in (lease, own)]
        },
        "Free": {"OK": [{"lease_id": i, "allocation_ids": [block.id]} for i in (lease, own)]},
        "Write": {"NOT_FOUND": [{"ranges": [r], "data": bytes(100)} for r in ranges]},
        "Read": {"NOT_FOUND": [{"ranges": [r]} for r in ranges]},
        "Fill": {"NOT_FOUND": [{"range": r} for r in ranges]},
        "Copy": {
            "NOT_FOUND": [{"source": r, "target": mine} for r in ranges]
            + [{"source": mine, "target": r} for r in ranges]
        },
        "CreateMapTicket": {
            "NOT_FOUND": [{"lease_id": i, "allocation_id": block.id} for i in (lease, own)]
            + [{"lease_id": lease, "wrap": spec[0]}]
        },
        "OpenName": {"NOT_FOUND": [{"lease_id": i, "name": "sealed"} for i in (lease, own)]},
        "SealName": {
            "NOT_FOUND": [
                {"lease_id": lease, "name": "draft"},
                {"lease_id": own, "name": "mine", "allocation_ids": [block.id]},
            ],
            "FAILED_PRECONDITION": [{"lease_id": own, "name": "draft"}],
        },
        "DeleteName": {
            "NOT_FOUND": [{"name": "sealed"}],
            "PERMISSION_DENIED": [{"name": "sealed", "tenant": "blue"}],
            "OK": [{"name": "draft", "writer_lease_id": lease}],
        },
        "ReleaseLease": {"OK": [{"lease_id": lease}]},
        "RevokeLease": {"PERMISSION_DENIED": [{"lease_id": lease}]},
        "RenewLeases": {"OK": [{"lease_ids": [lease]}]},
        "ReportUsage": {"NOT_FOUND": [{"lease_id": lease, "measured_bytes": 1}]},
        "ListAllocations": {"NOT_FOUND": [{"lease_id": lease}], "OK": [{}, {"page_size": 1}]},
        "ListDevices": {"OK": [{"holder_count": 5}]},
        "OpenSession": {"OK": [{}]},
        "Fence": {"OK": [fence]},
        "Drain": {"PERMISSION_DENIED": [{}, {"force": True}]},
        "TrimPool": {"PERMISSION_DENIED": [{}]},
        "ResetPeakStats": {"PERMISSION_DENIED": [{}]},
        "FindKeys": {"OK": [keys]},
        "GetValues": {"OK": [keys]},
        "PutValues": {"OK": [keys | {"sizes": [1], "data": b"1"}]},
        "DeleteKeys": {"OK": [keys]},
        "ClearNamespace": {
            "OK": [{"name_space": "cache"}],
            "PERMISSION_DENIED": [{"name_space": "cache", "tenant": "blue"}],
        },
    }
    for rpc in ("ListLeases", "ListNames", "ListNamespaces", "ListEvents", "GetPoolLayout"):
        tries[rpc] = {"OK": [{}, {"page_size": 1}]}
    for rpc in ("GetDeviceProperties", "GetMemoryStats", "WatchMemoryStats"):
        tries[rpc] = {"OK": [{}]}
    assert set(tries) == {name for name, m in METHODS.items() if m.full_name.startswith("gpupool")}

    for rpc, by_code in tries.items():
        for code, fields in [(key, each) for key in by_code for each in by_code[key]]:
            got, text = outcome(green, rpc, fields)
            assert got == code, (rpc, fields, text)
            unknown = [word for word in ("blue", lease, block.id, named.id) if str(word) in text]
            assert [word for word in unknown if str(word) not in str(fields)] == [], (rpc, text)
    assert green.RenewLeases(lease_ids=[lease]).lost_lease_ids == [lease]
    assert "FORGOTTEN" in str(green.Fence(**fence)) and "FAILED" in str(blue.Fence(**fence))
    assert [str(blue.allocations()), str(blue.ListNames()), str(blue.ListNamespaces())] == before
    assert blue.read(block, 0, len(SECRET)) == SECRET.encode()

    assert SECRET not in str(as_tenant(shared, "eyes").ListDevices(holder_count=5))
    assert SECRET not in shared.http("/metrics")
    ops = as_tenant(shared, "ops")
    assert [holder.tenant for holder in ops.ListEvents().events[-1].holders] == ["blue", "green"]
    assert len(ops.allocations(page_size=1)) == 3 and len(ops.ListNames().names) == 4


def test_sixteen_clients_never_pass_one_quota_by_any_route(start, config, backend):
    daemon = start(GIB, "--config", config)
    ops, done, lock = as_tenant(daemon, "ops"), threading.Event(), threading.Lock()
    orphans, heaps = [], [1] if backend == "host" else [1, 2, 3, 4]

    def take(api, rng, name):
        """Takes memory by one route, and leaves it taken."""
        route = rng.choice(["batch", "tiny", "name", "orphan", "reserve", "outlive"])
        lease = api.lease(reserve_bytes=2 * MIB if route in ("reserve", "outlive") else 0)
        if route == "batch":
            specs = [{"size_bytes": 300_000, "heap": rng.choice(heaps)} for _ in range(5)]
            api.Allocate(lease_id=lease, specs=specs)
            return
        block = api.allocate(lease, rng.choice([1, MIB]), mappable=route in ("tiny", "orphan"))
        if route == "orphan":
            with lock:
                orphans.append(count_as_mapped(daemon, api, block))
        if route in ("name", "outlive"):
            api.OpenName(lease_id=lease, name=name, mode=3)
            api.SealName(lease_id=lease, name=name, allocation_ids=[block.id])
        if route in ("name", "outlive", "orphan"):
            api.ReleaseLease(lease_id=lease)

    def race(seed):
        api, rng, refusals = as_tenant(daemon, "red"), random.Random(seed), 0
        for turn in range(12):
            try:
                take(api, rng, f"{seed}-{turn}")
            except grpc.RpcError as error:
                assert 'the quota of tenant "red"' in error.details()
                refusals += 1
        return refusals

    def held(stats):
        """By the device's own counters: a reservation's blocks lie in what it has drawn."""
        return sum(heap.active_bytes for heap in stats.heaps) + stats.promised_bytes

    def watch():
        most = 0
        while not done.is_set():
            most = max(most, held(ops.stats()))
        return most

    with ThreadPoolExecutor(17) as threads:
        watcher = threads.submit(watch)
        try:
            refusals = sum(threads.map(race, range(16)))
        finally:
            done.set()
    assert watcher.result() <= QUOTA and refusals == ops.stats().num_quota_refusals > 0

    reserving = {lease.id: lease.reserve_bytes for lease in ops.leases() if lease.reserve_bytes}
    outside = [b.active_bytes for b in ops.allocations() if not set(b.lease_ids) & set(reserving)]
    (red,) = as_tenant(daemon, "red").stats().tenants
    assert QUOTA - 2 * MIB < red.used_bytes == sum(outside) + sum(reserving.values()) <= QUOTA
    assert ops.stats().orphaned_bytes == 2 * MIB * len(orphans) > 0
    for orphan in orphans:
        orphan.close()


@pytest.mark.parametrize("end", ["free", "expire", "revoke"])
def test_the_next_tenant_reads_only_zeros(start, config, end):
    daemon = start(size := 64 * MIB, "--config", config)
    blue, green, ops = (as_tenant(daemon, name) for name in ("blue", "green", "ops"))
    lease = blue.lease(1 if end == "expire" else 600, reserve_bytes=16 * MIB)
    specs = [{"size_bytes": 16 * MIB}] * 3 + [{"size_bytes": 16 * MIB, "mappable": True}]
    for block in blue.Allocate(lease_id=lease, specs=specs).allocations:
        blue.RenewLeases(lease_ids=[lease])
        blue.Fill(range=span(block), value=0xAB)
    if end != "expire":
        (blue.ReleaseLease if end == "free" else ops.RevokeLease)(lease_id=lease)
    wait_until(lambda: not ops.leases())
    for mappable in (False, True):
        block = green.allocate(green.lease(), size, mappable=mappable)
        assert green.read(block) == bytes(size)
        green.free(block)


def test_statistics_say_what_the_caller_may_still_take(shared, config):
    red, eyes = as_tenant(shared, "red"), as_tenant(shared, "eyes")
    lease = red.lease(reserve_bytes=16 * MIB)
    red.allocate(lease, 8 * MIB)
    red.allocate(red.lease(), 40 * MIB)
    assert red.stats().allowance_bytes == 8 * MIB and eyes.stats().allowance_bytes == 0
    assert as_tenant(shared, "blue").stats().allowance_bytes == red.stats().available_bytes
    tenants = {tenant.tenant: tenant for tenant in eyes.stats().tenants}
    assert (tenants["red"].used_bytes, tenants["red"].quota_bytes.value) == (56 * MIB, QUOTA)
    assert set(tenants) == set(TENANTS) and not tenants["blue"].HasField("quota_bytes")
    assert f'tenant="red"}} {56 * MIB}\n' in shared.http("/metrics")
    with over_quota("it uses 56MiB of 64MiB"):
        red.allocate(lease, 8 * MIB + 1)

    write_config(config, TENANTS | {"red": {"quota": 0}})
    reload(shared)
    red.allocate(lease, 8 * MIB)
    with over_quota():
        red.allocate(lease, 1)


def test_blocks_that_outlive_reservations_cannot_take_the_device(shared):
    red = as_tenant(shared, "red")
    with over_quota("ended reservations"):
        for name in map(str, range(100)):
            block = red.allocate(lease := red.lease(reserve_bytes=2 * MIB), 1)
            red.OpenName(lease_id=lease, name=name, mode=3)
            red.SealName(lease_id=lease, name=name, allocation_ids=[block.id])
            red.ReleaseLease(lease_id=lease)
    assert red.stats().available_bytes == GIB - QUOTA


def test_an_admin_takes_a_lease_in_a_tenants_name(shared):
    ops, red = as_tenant(shared, "ops"), as_tenant(shared, "red")
    with over_quota():
        ops.lease(tenant="red", reserve_bytes=QUOTA + 1)
    with refused("NOT_FOUND", 'no tenant "pink"'):
        ops.lease(tenant="pink")
    parent = ops.lease(tenant="red", reserve_bytes=QUOTA)
    red.allocate(child := red.lease(parent_lease_id=parent), QUOTA)
    red.OpenName(lease_id=child, name="n", mode=3)
    with refused("NOT_FOUND"):
        ops.DeleteName(name="n")
    ops.DeleteName(name="n", tenant="red")
    ops.ReleaseLease(lease_id=parent)
    assert red.stats().allowance_bytes == QUOTA


def test_a_ticket_is_void_once_its_tenant_may_not_map(shared, config):
    blue = as_tenant(shared, "blue")
    ticket = ticket_for(blue, blue.allocate(blue.lease(), 1, mappable=True))
    write_config(config, TENANTS | {"blue": {"map": "no"}})
    reload(shared)
    with pytest.raises(Refused, match="may no longer map"), contextlib.closing(blue.channel):
        redeem(shared, ticket)


def test_a_caller_is_told_who_it_is_and_where_others_would_fit(shared):
    reply = as_tenant(shared, "red").ListDevices()
    assert (reply.tenant, reply.role) == ("red", 2)

    def fit(caller, *flags):
        return shared.cli("fit", "128MiB", *flags, GPUPOOL_TOKEN=token_of(caller)).returncode

    assert [fit("eyes"), fit("red"), fit("blue")] == [0, 1, 0]
    assert [fit("eyes", "--tenant", name) for name in ("blue", "red", "pink")] == [0, 1, 1]


def test_the_layouts_pages_do_not_show_where_anothers_blocks_are(shared):
    blue, red = as_tenant(shared, "blue"), as_tenant(shared, "red")
    for size in (1024, 4096, 768):
        blue.allocate(blue.lease(), size)
    page = red.GetPoolLayout(page_size=1)
    assert (len(page.extents), len(page.blocks), page.next_page_token) == (1, 0, "")


@pytest.mark.parametrize("role", ["user", "observer"])
def test_a_ticket_does_not_outlast_its_role(shared, config, role):
    blue = as_tenant(shared, "blue")
    ticket = ticket_for(as_tenant(shared, "ops"), blue.allocate(blue.lease(), 1, mappable=True))
    write_config(config, TENANTS | {"ops": {"role": role}})
    reload(shared)
    with pytest.raises(Refused, match="no longer"):
        redeem(shared, ticket)


def test_requests_that_wait_for_the_driver_are_limited_for_each_tenant(fake, config, folder):
    gate = folder / "gate"
    daemon = fake("t4", "--config", config, FAKE_CUDA_FAULTS=f"cuMemCreate:@{gate}:hold")
    blue, green = as_tenant(daemon, "blue"), as_tenant(daemon, "green")
    batch = {"lease_id": blue.lease(), "specs": [{"size_bytes": 1}] * 4096}
    request = message("AllocateRequest")(**batch).SerializeToString() + b"\x78\x00" * 100_000
    single = {"lease_id": green.lease(), "specs": [{"size_bytes": 1}]}
    gate.touch()
    flood = [blue.start("Allocate", request) for _ in range(16)]
    wait_until(lambda: any(call.done() for call in flood), "a refusal")
    assert "over 64MiB" in next(call for call in flood if call.done()).exception().details()
    others = [green.start("Allocate", single) for _ in range(1100)]
    gate.unlink()
    assert all(call.result().allocations for call in others)
    wait_until(lambda: all(call.done() for call in flood))
    assert blue.Allocate(**batch).allocations
