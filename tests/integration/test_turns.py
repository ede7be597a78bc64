"""One tenant does its worst, and another is served ahead of it. tests/soak/bounds.py times that."""

import contextlib
import resource
import signal

import pytest

from support.map_socket import Refused, count_as_mapped
from support.paths import GIB, MIB
from support.processes import pause
from support.trust import as_tenant, write_config
from support.wire import refused, span

TENANTS = {"greedy": {}, "modest": {}, "late": {}, "ops": {"role": "admin"}}


@pytest.fixture
def config(folder):
    return write_config(folder / "config", TENANTS)


@pytest.fixture
def shared(launch, config):
    return launch("--backend", "host", "--host-memory", "4GiB", "--config", config)


@pytest.fixture
def slow(folder):
    return folder / "slow"


def flood(api, method, request, count):
    stub = api.stub(method)
    return [stub.future(request, timeout=300) for _ in range(count)]


def arrive(api):
    """A connection's calls arrive in order."""
    api.stats()


def most_are_waiting(calls):
    return sum(call.done() for call in calls) < len(calls) / 2


def test_a_write_goes_ahead_of_another_tenants_fills(fake, config, slow):
    daemon = fake("t4", "--config", config, FAKE_CUDA_FAULTS=f"cuMemsetD8Async:@{slow}:50ms")
    greedy, modest = as_tenant(daemon, "greedy"), as_tenant(daemon, "modest")
    own, other = modest.allocate(modest.lease(), 4), greedy.allocate(greedy.lease(), 4)
    slow.touch()
    fills = flood(greedy, "Fill", {"range": span(other), "value": 1}, 600)
    arrive(greedy)
    modest.write(own, b"mine")
    assert modest.read(own) == b"mine" and most_are_waiting(fills)
    slow.unlink()
    assert not any(call.exception() for call in fills)


def test_a_miss_and_a_mapping_go_ahead_of_another_tenants_misses(fake, config, slow):
    daemon = fake("t4", "--config", config, FAKE_CUDA_FAULTS=f"cuMemCreate:@{slow}:50ms")
    greedy, modest = as_tenant(daemon, "greedy"), as_tenant(daemon, "modest")
    slow.touch()
    request = {"lease_id": greedy.lease(), "specs": [{"size_bytes": 8 * MIB}]}
    misses = flood(greedy, "Allocate", request, 300)
    arrive(greedy)
    count_as_mapped(daemon, modest, modest.allocate(modest.lease(), 1, mappable=True)).close()
    assert most_are_waiting(misses)
    slow.unlink()
    assert not any(call.exception() for call in misses)


def test_calls_go_ahead_of_another_tenants_long_lists(shared):
    greedy, modest = as_tenant(shared, "greedy"), as_tenant(shared, "modest")
    lease = modest.lease()
    for _ in range(4):
        specs = [{"size_bytes": 1}] * 4096
        block = modest.Allocate(lease_id=lease, specs=specs).allocations[0]
    arrive(greedy)
    pause(shared.process)
    layouts = flood(greedy, "GetPoolLayout", {}, 1500)
    shared.process.send_signal(signal.SIGCONT)
    arrive(greedy)
    modest.write(block, b"x")
    assert not modest.RenewLeases(lease_ids=[lease]).lost_lease_ids
    assert len(modest.leases()) == 1 and modest.Check().status == 1
    assert most_are_waiting(layouts)
    shared.kill()


def test_only_a_job_that_needs_freed_memory_waits_for_it(fake, config, slow):
    daemon = fake("t4:4GiB", "--config", config, FAKE_CUDA_FAULTS=f"cuMemsetD8Async:@{slow}:2ms")
    greedy, modest, ops = (as_tenant(daemon, name) for name in ("greedy", "modest", "ops"))
    dead, size = greedy.lease(), 64 * 1024
    for _ in range(3):
        blocks = greedy.Allocate(lease_id=dead, specs=[{"size_bytes": size}] * 4096).allocations
        greedy.Write([{"ranges": [span(block, 0, 1) for block in blocks], "data": b"x" * 4096}])
    slow.touch()
    greedy.ReleaseLease(lease_id=dead)
    most = ops.stats().available_bytes - 256 * MIB
    large = {"lease_id": greedy.lease(), "specs": [{"size_bytes": most}]}
    waiting = [greedy.start("Allocate", large), ops.start("TrimPool", {})]
    arrive(greedy)
    arrive(ops)

    modest.allocate(modest.lease(), 64 * MIB)
    modest.lease(reserve_bytes=64 * MIB)
    assert not any(call.done() for call in waiting)
    slow.unlink()
    assert not any(call.exception() for call in waiting)
    assert ops.stats().num_oom == 0


def test_a_tenants_events_outlast_anothers_flood(shared):
    greedy, modest, ops = (as_tenant(shared, name) for name in ("greedy", "modest", "ops"))
    lost = modest.lease()
    ops.RevokeLease(lease_id=lost)
    request = {"lease_id": greedy.lease(), "specs": [{"size_bytes": 8 * GIB}]}
    assert all(call.exception() for call in flood(greedy, "Allocate", request, 600))

    def events_of(api):
        return [event for page in api.pages("ListEvents", page_size=100) for event in page.events]

    assert [event.lease_id for event in events_of(modest)] == [lost]
    assert len(events_of(greedy)) == 512
    assert events_of(ops) == events_of(modest) + events_of(greedy)


def map_until_refused(daemon, api, block, stack):
    with pytest.raises(Refused, match=r"LIMIT_EXCEEDED.*descriptors"):
        for count in range(512):  # noqa: B007
            stack.enter_context(count_as_mapped(daemon, api, block))
    return count


def test_each_tenant_finds_descriptors_for_its_mappings(shared):
    resource.prlimit(shared.process.pid, resource.RLIMIT_NOFILE, (512, 512))
    counts = []
    with contextlib.ExitStack() as stack:
        for name in ("greedy", "modest", "late"):
            api = as_tenant(shared, name)
            block = api.allocate(api.lease(), 1, mappable=True)
            counts.append(map_until_refused(shared, api, block, stack))
            with refused("RESOURCE_EXHAUSTED", "descriptors", "LIMIT_EXCEEDED"):
                specs = [{"size_bytes": 1, "mappable": True}] * 4
                api.Allocate(lease_id=block.lease_ids[0], specs=specs)
    assert min(counts) >= 20 and sum(counts) <= 256

    api.Free(lease_id=block.lease_ids[0], allocation_ids=[1])  # It sees to ended mappings first.
    with contextlib.ExitStack() as stack:
        assert map_until_refused(shared, api, block, stack) >= counts[0] - 4
