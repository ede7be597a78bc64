"""No call takes effect after a later one, and none that failed leaves anything behind.

Each RPC that changes something has stories. A story is a generator: it sets the scene, yields the
call that the link will spoil, makes its later calls, yields again for the link to heal, and then
checks. What it is sent back is the spoiled call's result, or FAILED."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import gpupool
from support.direct import CODES
from support.paths import MIB
from support.patience import again
from support.processes import wait_until
from support.proxy import REPLIES, REQUESTS, Proxy
from support.wire import METHODS

FAILED = object()
STORIES = []


def story(rpc):
    return lambda tell: STORIES.append(pytest.param(rpc, tell, id=tell.__name__)) or tell


def held_by(scene):
    return [block.id for block in scene.api.allocations(lease_id=scene.lease.id)]


def names(scene):
    return {name.name: name.sealed for name in scene.api.ListNames().names}


def lease_ids(scene):
    return {lease.id for lease in scene.api.leases()}


def others_block(scene, **spec):
    block = scene.api.allocate(scene.api.lease(), MIB, **spec)
    scene.api.write(block, b"kept")
    return block


def others_name(scene):
    block = others_block(scene)
    scene.api.OpenName(lease_id=block.lease_ids[0], name="n", mode="OPEN_MODE_CREATE")
    scene.api.SealName(lease_id=block.lease_ids[0], name="n", allocation_ids=[block.id])
    return block


def overwritten(block, spoiled):
    yield spoiled
    again(block.write, b"new")
    yield
    assert again(block.read) == b"new"


@story("Write")
def write(scene):
    block = again(scene.lease.alloc, 3)
    yield from overwritten(block, lambda: block.write(b"old"))


@story("Write")
def asynchronous_write(scene):
    block = again(scene.lease.alloc, 3)
    yield from overwritten(block, lambda: scene.client.write_async([(block, b"old")]).result())


@story("Fill")
def fill(scene):
    block = again(scene.lease.alloc, 3)
    yield from overwritten(block, lambda: block.fill(1))


@story("Copy")
def copy(scene):
    block, source = again(scene.lease.alloc_many, [3, 3])
    yield from overwritten(block, lambda: block.copy_from(source))


@story("Copy")
def copy_and_overwrite_its_source(scene):
    block, source = again(scene.lease.alloc_many, [3, 3])
    yield lambda: block.copy_from(source)
    again(source.write, b"new")
    yield
    assert again(block.read) == bytes(3)


@story("Allocate")
def allocate(scene):
    block = yield lambda: scene.lease.alloc(MIB)
    yield
    wanted = [] if block is FAILED else [block.allocation_id]
    wait_until(lambda: held_by(scene) == wanted)


@story("Free")
def free_and_hold_again(scene):
    block = others_block(scene)
    yield again(scene.lease.hold, block.id).close
    held = again(scene.lease.hold, block.id)
    yield
    scene.api.free(block)
    assert again(held.read, 4) == b"kept"


@story("Free")
def free_and_open_again(scene):
    block = others_name(scene)
    yield again(scene.lease.open_name, "n").close
    (held,) = again(scene.lease.open_name, "n").buffers
    yield
    scene.api.free(block)
    scene.api.DeleteName(name="n")
    assert again(held.read, 4) == b"kept"


@story("Hold")
def hold(scene):
    block = others_block(scene)
    held = yield lambda: scene.lease.hold(block.id)
    yield
    wait_until(lambda: held_by(scene) == ([] if held is FAILED else [block.id]))


@story("Hold")
def hold_what_is_held_already(scene):
    block = others_block(scene)
    first = again(scene.lease.hold, block.id)
    yield lambda: scene.lease.hold(block.id)
    again(first.read, 4)
    yield
    scene.api.free(block)
    assert again(first.read, 4) == b"kept"


@story("OpenName")
def open_a_name(scene):
    block = others_name(scene)
    name = yield lambda: scene.lease.open_name("n")
    yield
    wait_until(lambda: held_by(scene) == ([] if name is FAILED else [block.id]))


@story("OpenName")
def create_a_name(scene):
    name = yield lambda: scene.lease.open_name("n", "create")
    yield
    wait_until(lambda: names(scene) == ({} if name is FAILED else {"n": False}))


@story("OpenName")
def create_a_name_again(scene):
    name = again(scene.lease.open_name, "n", "create")
    second = yield lambda: scene.lease.open_name("n", "create")
    again(name.seal, [])
    yield
    assert names(scene) == {"n": True}, second


@story("SealName")
def seal(scene):
    name = again(scene.lease.open_name, "n", "create")
    yield lambda: name.seal([], b"old")
    with contextlib.suppress(gpupool.NotFoundError):
        again(scene.device.delete_name, "n")
    draft = again(scene.lease.open_name, "n", "create")
    yield
    assert draft.writer and names(scene) == {"n": False}


@story("DeleteName")
def delete(scene):
    others_name(scene)
    yield lambda: scene.device.delete_name("n")
    with contextlib.suppress(gpupool.NotFoundError):
        again(scene.device.delete_name, "n")
    draft = again(scene.lease.open_name, "n", "create")
    again(draft.seal, [])
    yield
    assert names(scene) == {"n": True}


@story("DeleteName")
def abandon(scene):
    yield again(scene.lease.open_name, "n", "create").close
    draft = again(scene.lease.open_name, "n", "create")
    yield
    again(draft.seal, [])


@story("AcquireLease")
def acquire(scene):
    lease = yield lambda: scene.device.lease(ttl=600)
    yield
    wanted = {scene.lease.id} if lease is FAILED else {scene.lease.id, lease.id}
    wait_until(lambda: lease_ids(scene) == wanted)


@story("ReleaseLease")
def release(scene):
    yield scene.lease.close
    yield
    wait_until(lambda: not lease_ids(scene))


@story("RevokeLease")
def revoke(scene):
    yield lambda: scene.device.revoke(scene.lease.id)
    try:
        kept = again(scene.lease.alloc, 1)
    except gpupool.LeaseLostError:
        kept = None
    yield
    assert lease_ids(scene) == (set() if kept is None else {scene.lease.id})


@story("TrimPool")
def trim(scene):
    yield scene.device.trim
    again(scene.device.trim)
    scene.api.free(others_block(scene))
    yield
    assert scene.api.stats().reserved_bytes


@story("ResetPeakStats")
def reset_peaks(scene):
    yield scene.device.reset_peak_stats
    again(scene.device.reset_peak_stats)
    scene.api.free(others_block(scene))
    yield
    assert scene.api.stats().peak_active_bytes == MIB


@story("Drain")
def drain_and_serve_again(scene):
    yield lambda: scene.device.drain(600)
    assert not again(scene.device.drain).stopping
    yield
    others_block(scene)


def test_every_rpc_that_changes_something_has_a_story():
    without_order = {
        "RenewLeases": "a late one finds its lease ended, or renews a live one",
        "ReportUsage": "each has a sequence number, by which the server ignores a late one",
        "CreateMapTicket": "a ticket that nobody received is never used, and runs out",
        "ClearNamespace": "a late one only drops entries, as an eviction may",
        "OpenSession": "it is the mechanism",
        "Fence": "it is the mechanism",
        "PutValues": "a key stands for its content, so a late one stores nothing wrong",
        "DeleteKeys": "a late one costs a miss, as an eviction would",
    }
    changing = {
        name
        for name, method in METHODS.items()
        if method.full_name.startswith("gpupool.")
        and not re.match("List|Get|Watch|Read|Find", name)
    }
    assert changing - without_order.keys() == {each.values[0] for each in STORIES}


def ended_calls(daemon, rpc):
    pattern = rf'^gpupool_rpc_duration_seconds_count{{method="{rpc}"}} (\d+)'
    return int(re.search(pattern, daemon.http("/metrics"), re.M)[1])


def on_each_transport(stories):
    """The relay passes no descriptor, so the direct protocol stays on its socket."""
    return [
        pytest.param(transport, *story.values, id=f"{story.id}-{transport}")
        for story in stories
        for transport in (("socket", "grpc") if story.values[0] in CODES else ("socket",))
    ]


@pytest.mark.parametrize("resets", [False, True], ids=["times_out", "is_reset"])
@pytest.mark.parametrize("direction", [REQUESTS, REPLIES])
@pytest.mark.parametrize(
    ("transport", "rpc", "tell"), on_each_transport(STORIES), indirect=["transport"]
)
def test_a_spoiled_call_keeps_its_place_and_leaves_nothing(
    launch, transport, rpc, tell, direction, resets
):
    daemon = launch("--backend=host", "--host-memory=64MiB", "--metrics=127.0.0.1:0")
    with (
        Proxy(daemon) as link,
        gpupool.connect(link.address, timeout=60 if resets else 0.5) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        device = again(client.device)
        lease = again(device.lease, ttl=600)
        warm = again(lease.alloc, 1)
        again(warm.write, b"x")
        warm.close()
        scene = SimpleNamespace(api=daemon.api, client=client, device=device, lease=lease)
        wait_until(lambda: not held_by(scene))
        again(device.trim)
        steps = tell(scene)
        spoiled = next(steps)

        goes_direct = transport != "grpc" and rpc in CODES
        if goes_direct:
            wait_until(lambda: device.transport() == "direct", "a direct connection")
        before = ended_calls(daemon, rpc)
        link.stall(direction)
        call = thread.submit(spoiled)
        if direction == REPLIES:
            wait_until(lambda: ended_calls(daemon, rpc) > before, "the call to take effect")
        else:
            # More than a ping, and headers come with their message or just before it.
            wait_until(lambda: link.held_bytes(REQUESTS) > 30, "the call to be on its way")
        if resets and direction == REQUESTS:
            assert any(each.held_bytes for each in link.direct_requests()) == goes_direct
        if resets:
            link.reset()
            result = call.result()
        elif isinstance(call.exception(), gpupool.DeadlineExceededError):
            result = FAILED
        else:
            result = call.result()
        link.reroute()
        steps.send(result)

        before = ended_calls(daemon, rpc)
        link.heal()
        if direction == REQUESTS:
            wait_until(lambda: ended_calls(daemon, rpc) > before, "the late call to arrive")
        next(steps, None)
