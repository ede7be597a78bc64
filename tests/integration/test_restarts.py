"""What outlasts a restart of a daemon that has a vault, as a stock client sees it."""

import mmap
import os
import random
import signal

import pytest

from support.map_socket import count_as_mapped, memfd, redeem, ticket_for
from support.paths import GIB, KIB, MIB
from support.processes import wait_until
from support.trust import as_tenant, write_config
from support.vault import await_whole
from support.wire import TIMEOUT, about, message, out_of_memory, refused, span

CREATE, PINNED = 3, 2
SUCCEEDED, FORGOTTEN = 2, 4


def publish(api, name, data=b"x", **fields):
    """A name that no lease holds."""
    lease = api.lease()
    api.OpenName(lease_id=lease, name=name, mode=CREATE)
    api.write(block := api.allocate(lease, len(data)), data)
    api.SealName(lease_id=lease, name=name, allocation_ids=[block.id], **fields)
    api.ReleaseLease(lease_id=lease)


def read_name(api, name):
    return api.read(api.OpenName(lease_id=api.lease(), name=name).allocations[0])


def in_session(api, method, session, epoch, **fields):
    header = [("gpupool-session", f"{session}.{epoch}")]
    return api.stub(method)(fields, timeout=TIMEOUT, metadata=header)


def everything(api):
    """All that the daemon tells, but for what depends on the moment or on other processes."""
    listed = api.ListDevices()
    stats = listed.devices[0].stats
    for field in ("sampled_at", "device_free_bytes", "largest_block_bytes"):
        stats.ClearField(field)
    for figures in (stats, *stats.heaps):
        for field in ("largest_block_bytes", "largest_mappable_bytes", "reservable_bytes"):
            if hasattr(figures, field):
                figures.ClearField(field)
    leases, names = api.leases(), api.ListNames().names
    for item in (*leases, *names):
        item.ClearField("expires_in")
    allocations = api.allocations()
    for allocation in allocations:
        allocation.lease_ids.sort()
    return listed.instance_id, listed.devices[0].properties, stats, leases, names, allocations


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_all_that_it_held_is_as_it_was(kept, how):
    api, rng = kept.api, random.Random(1)
    plain = api.lease(labels={"job": "é\n", "team": ""}, limit_bytes=200 * MIB)
    parent = api.lease(reserve_bytes=64 * MIB)
    child = api.lease(parent_lease_id=parent)
    api.lease(reserve_bytes=8 * MIB, external=True)
    contents = []
    for lease, size, spec in [
        (plain, 1, {"label": "tiny", "element_type": "u8", "element_size": 1}),
        (plain, 9 * MIB + 3, {"alignment": 2 * MIB}),
        (plain, 3 * MIB, {"mappable": True}),
        (parent, 5 * MIB, {}),
        (child, 100 * KIB, {}),
        (child, MIB, {"mappable": True}),
    ]:
        contents.append((api.allocate(lease, size, **spec), rng.randbytes(size)))
        api.write(*contents[-1])
    api.Hold(lease_id=child, allocation_ids=[contents[0][0].id])
    api.free(api.allocate(plain, 20 * MIB))
    api.OpenName(lease_id=plain, name="draft", mode=CREATE)
    publish(api, "model", b"weights", metadata=b"\0meta", keep=True)
    with refused("RESOURCE_EXHAUSTED", "limit", "QUOTA_EXCEEDED"):
        api.allocate(plain, 300 * MIB)
    with out_of_memory():
        api.allocate(parent, 2 * GIB)
    before = everything(api)

    for _ in range(2):
        api = kept.restart(how).api
        assert everything(api) == before
    assert kept.metrics()["gpupool_restores_total", None] == 2
    for block, data in contents:
        assert api.read(block) == data
    assert api.OpenName(lease_id=child, name="model").metadata == b"\0meta"
    assert read_name(api, "model") == b"weights"
    api.SealName(lease_id=plain, name="draft", allocation_ids=[contents[1][0].id])
    for lease in api.leases():
        api.ReleaseLease(lease_id=lease.id)
    for name in ("model", "draft"):
        api.DeleteName(name=name)
    api.TrimPool()
    assert api.stats().reserved_bytes == 0
    assert kept.sample("vault_descriptors") <= 2


def test_free_memory_is_zero_whatever_the_last_daemon_had_left_to_clear(kept):
    api, lease = kept.api, kept.api.lease()
    blocks = [api.allocate(lease, size) for size in (300, 300, 300, 400 * MIB, 3 * MIB)]
    for block in blocks:
        api.Fill(range=span(block), value=0xEE)
    api.Free(lease_id=lease, allocation_ids=[blocks[1].id, blocks[3].id])
    api = kept.restart().api
    api.Free(lease_id=lease, allocation_ids=[blocks[0].id, blocks[4].id])
    for size in (300, 300, 403 * MIB):
        block = api.allocate(lease, size)
        for offset in range(0, size, 50 * MIB):
            assert not any(api.read(block, offset, min(size - offset, 4 * KIB)))
        assert not any(api.read(block, size - 300))
    assert api.stats().reserved_bytes < 450 * MIB


def test_a_block_that_outlived_its_reservation_gives_that_back_in_the_end(kept):
    api, lease = kept.api, kept.api.lease(reserve_bytes=64 * MIB)
    api.OpenName(lease_id=lease, name="left", mode=CREATE)
    api.write(block := api.allocate(lease, 3 * MIB), b"left")
    api.SealName(lease_id=lease, name="left", allocation_ids=[block.id])
    api.ReleaseLease(lease_id=lease)
    api = kept.restart().api
    assert api.stats().promised_bytes == 0
    reader = api.lease()
    assert api.read(api.OpenName(lease_id=reader, name="left").allocations[0], 0, 4) == b"left"
    api.ReleaseLease(lease_id=reader)
    api.DeleteName(name="left")
    wait_until(lambda: api.stats().reserved_bytes == 0)


def test_a_lease_gets_a_fresh_ttl_and_a_linger_goes_on(kept):
    api = kept.api
    api.lease(seconds=600)
    publish(api, "lingering", linger={"seconds": 600})
    wait_until(lambda: api.ListNames().names[0].expires_in.seconds < 598)
    api = kept.restart().api
    (lease,), (name,) = api.leases(), api.ListNames().names
    assert 500 < name.expires_in.seconds <= 598
    assert lease.expires_in.ToNanoseconds() > name.expires_in.ToNanoseconds() + 10**9
    short = api.lease(seconds=1)
    api = kept.restart().api
    wait_until(lambda: short not in [lease.id for lease in api.leases()])


def test_names_are_still_evicted_in_the_order_of_their_use(start, vault):
    daemon = start(64 * MIB, *vault.flags)
    for name in "abc":
        publish(daemon.api, name, bytes(16 * MIB), evictable=True)
    daemon.api.OpenName(lease_id=(reader := daemon.api.lease()), name="a")
    daemon.api.ReleaseLease(lease_id=reader)
    api = daemon.restart().restart().api
    api.allocate(api.lease(), 32 * MIB)
    assert sorted(name.name for name in api.ListNames().names) == ["a", "c"]


def test_a_mapping_counts_until_its_process_lets_go(kept):
    api, lease = kept.api, kept.api.lease()
    blocks = [api.allocate(lease, 2 * MIB, mappable=True) for _ in range(2)]
    stays, goes = (count_as_mapped(kept, api, block) for block in blocks)
    api.ReleaseLease(lease_id=lease)
    kept.kill()
    goes.close()
    api = kept.start().api
    wait_until(lambda: [block.id for block in api.allocations()] == [blocks[0].id])
    assert api.stats().orphaned_bytes == 2 * MIB
    stays.setblocking(False)
    with pytest.raises(BlockingIOError):
        stays.recv(1)
    stays.close()
    wait_until(lambda: api.stats().reserved_bytes == 0)


def test_host_memory_stays_shared_with_those_who_mapped_or_gave_it(launch, vault):
    daemon = launch("--backend=host", "--host-memory=1GiB", *vault.flags)
    api, lease = daemon.api, daemon.api.lease()
    block, session = api.allocate(lease, MIB, mappable=True), api.OpenSession().session_id
    with memfd(MIB) as own:
        wrap = {"lease_id": lease, "wrap": {"size_bytes": MIB}}
        ticket = in_session(api, "CreateMapTicket", session, 1, **wrap).ticket
        redeem(daemon, ticket, [own])[0].close()
        given = mmap.mmap(own, MIB)
    api = daemon.restart().api

    (wrapped,) = api.allocations(lease_id=lease, session_id=session, epoch=1)
    given[:5] = b"given"
    assert api.read(wrapped, 0, 5) == b"given" and api.stats().wrapped_bytes == MIB
    link, _, descriptor = redeem(daemon, ticket_for(api, block))
    with link, mmap.mmap(descriptor, MIB) as mapped:
        os.close(descriptor)
        api.write(block, b"mapped")
        assert mapped[:6] == b"mapped"
    assert api.stats().device_free_bytes == GIB - 2 * MIB


def test_the_pinned_heap_is_kept(kept, backend):
    if backend == "host":
        pytest.skip("the host device has one heap")
    lease, data = kept.api.lease(), random.Random(2).randbytes(9 * MIB)
    blocks = [kept.api.allocate(lease, len(data), heap=PINNED, mappable=m) for m in (False, True)]
    for block in blocks:
        kept.api.write(block, data)
    api = kept.restart().api
    on_device = api.allocate(lease, len(data))
    api.Copy(target=span(on_device), source=span(blocks[0]))
    assert [api.read(block) for block in (*blocks, on_device)] == [data] * 3


def test_a_repeated_request_gets_its_first_answer(kept):
    api = kept.api
    granted = api.AcquireLease(request_id="lease", reserve_bytes=8 * MIB, ttl={"seconds": 600})
    request = {"lease_id": granted.lease.id, "specs": [{"size_bytes": MIB}]}
    allocated = api.Allocate(request_id="block", **request)
    filler = api.allocate(granted.lease.id, 900 * MIB)
    too_large = {"lease_id": granted.lease.id, "specs": [{"size_bytes": 200 * MIB}]}
    with out_of_memory():
        api.Allocate(request_id="refused", **too_large)
    api.free(filler)

    api = kept.restart().restart().api
    again = api.AcquireLease(request_id="lease", reserve_bytes=8 * MIB, ttl={"seconds": 600})
    assert (again, api.Allocate(request_id="block", **request)) == (granted, allocated)
    with out_of_memory():
        api.Allocate(request_id="refused", **too_large)
    with refused("INVALID_ARGUMENT", "other arguments"):
        api.Allocate(request_id="block", **too_large)
    assert (len(api.leases()), len(api.allocations())) == (1, 1)


def test_no_call_of_an_old_session_gets_in_and_a_fence_tells_what_one_did(kept):
    api, lease = kept.api, kept.api.lease()
    publish(api, "old")
    api.OpenName(lease_id=lease, name="new", mode=CREATE)
    calls = {
        "AcquireLease": {"ttl": {"seconds": 600}},
        "RevokeLease": {"lease_id": api.lease()},
        "SealName": {"lease_id": lease, "name": "new"},
        "DeleteName": {"name": "old"},
        "Allocate": {"lease_id": lease, "specs": [{"size_bytes": 1}]},
    }
    sessions = {method: api.OpenSession().session_id for method in calls}
    replies = {m: in_session(api, m, sessions[m], 1, **fields) for m, fields in calls.items()}

    api = kept.restart().api
    for method, session in sessions.items():
        with refused("CANCELLED", "no session"):
            in_session(api, method, session, 2, **calls[method])
        assert api.Fence(session_id=session, epoch=2).outcome == FORGOTTEN
        verdict = api.Fence(session_id=session, epoch=1)
        if method == "Allocate":
            assert verdict.outcome == FORGOTTEN
            (found,) = api.allocations(lease_id=lease, session_id=session, epoch=1)
            assert found.id == replies[method].allocations[0].id
        else:
            assert verdict.outcome == SUCCEEDED
            assert message(f"{method}Response").FromString(verdict.reply) == replies[method]


def test_tenants_keep_what_is_theirs_even_if_they_leave_the_config(start, vault, folder):
    tenants = {"root": {"role": "admin"}, "ann": {"quota": "10MiB"}, "bob": {}, "idle": {}}
    config = write_config(folder / "ini", tenants)
    daemon = start(GIB, "--config", config, *vault.flags)
    for name in ("ann", "bob"):
        publish(as_tenant(daemon, name), "secret", name.encode() * MIB, keep=True)
    idle = as_tenant(daemon, "idle")
    idle.ReleaseLease(lease_id=idle.lease())

    write_config(config, {name: tenants[name] for name in ("root", "ann")} | {"new": {}})
    daemon.restart()
    root, ann = as_tenant(daemon, "root"), as_tenant(daemon, "ann")
    assert (
        "tenant_removed tenant=bob" in wait_until(lambda: daemon.log) and "idle" not in daemon.log
    )
    assert sorted(name.tenant for name in root.ListNames().names) == ["ann", "bob"]
    assert not as_tenant(daemon, "new").ListNames().names
    assert read_name(ann, "secret") == b"ann" * MIB
    with refused("RESOURCE_EXHAUSTED", "quota", "QUOTA_EXCEEDED"):
        ann.allocate(ann.lease(), 8 * MIB)

    write_config(config, tenants)
    assert read_name(as_tenant(daemon.restart(), "bob"), "secret") == b"bob" * MIB


@pytest.mark.parametrize("budget", [64 * MIB, 8 * GIB])
def test_the_budget_may_change_if_all_fits(start, vault, budget):
    first, rng = start(512 * MIB, *vault.flags), random.Random(3)
    lease = first.api.lease(reserve_bytes=8 * MIB)
    cache = first.api.allocate(lease, 400 * MIB)
    contents = [
        (first.api.allocate(lease, n), rng.randbytes(n)) for n in (MIB, 9 * MIB, 7 * MIB, 9)
    ]
    for block, data in contents:
        first.api.write(block, data)
    first.api.free(cache)
    first.kill()

    api = start(budget, *vault.flags).restart().api
    assert [api.read(block) for block, _ in contents] == [data for _, data in contents]
    stats = api.stats()
    assert stats.available_bytes == about(budget - 17 * MIB)
    assert not any(api.read(api.allocate(lease, budget - 40 * MIB), 0, MIB))


def test_a_new_vault_is_filled_and_serves_the_next_restart(kept, vault):
    api, lease = kept.api, kept.api.lease(reserve_bytes=8 * MIB)
    blocks = [api.allocate(lease, 20 * MIB), api.allocate(lease, MIB, mappable=True)]
    with count_as_mapped(kept, api, blocks[1]):
        vault.kill()
        wait_until(lambda: kept.sample("vault_holds_all") == 0)
        blocks.append(api.allocate(lease, 30 * MIB))
        api.free(blocks.pop(0))
        api.TrimPool()
        for block in blocks:
            api.write(block, b"%d" % block.id)
        vault.start()
        await_whole(kept)
        assert kept.sample("vault_fills_total") == 1

        api = kept.restart().api
        assert all(api.read(block, 0, 20).startswith(b"%d" % block.id) for block in blocks)
        assert sum(block.mapping_count for block in api.allocations()) == 1


def test_the_journal_follows_the_live_state_and_not_its_history(launch, vault):
    daemon = launch("--backend=host", "--host-memory=1GiB", "--metrics=127.0.0.1:0", *vault.flags)
    api, lease = daemon.api, daemon.api.lease()
    specs = [{"size_bytes": 1}] * 4000
    batches = [api.Allocate(lease_id=lease, specs=specs, brief=True) for _ in range(10)]
    for batch in batches:
        api.Free(lease_id=lease, allocation_ids=batch.allocation_ids[100:])
    (journal,) = vault.journals()
    live_bytes = daemon.metrics()["gpupool_journal_live_bytes", None]
    wait_until(lambda: journal.stat().st_blocks * 512 <= 3 * live_bytes)
    assert daemon.metrics()["gpupool_journal_bytes", None] >= journal.stat().st_blocks * 512
    assert len(daemon.restart().api.allocations()) == 1000
