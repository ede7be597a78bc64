"""What a failed call has left on the server refuses no later call, and does not stay."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import gpupool
from gpupool._abi import gpupool_open_options
from gpupool._options import sized
from support.paths import BUILD, MIB
from support.patience import again
from support.processes import wait_until
from support.proxy import REPLIES, REQUESTS, Proxy

MOST = 48 * MIB
OPEN_CREATE = 3


@pytest.fixture
def scene(launch):
    daemon = launch("--backend=host", "--host-memory=64MiB")
    with Proxy(daemon) as link, gpupool.connect(link.address, timeout=0.5) as client:
        device = again(client.device)
        lease = again(device.lease, ttl=600)
        yield SimpleNamespace(api=daemon.api, link=link, client=client, device=device, lease=lease)


@contextlib.contextmanager
def outage(scene, direction, meanwhile=lambda: None):
    """It ends once the library has tried to tidy up and failed, so the next call comes first."""
    scene.link.stall(direction)
    with contextlib.suppress(gpupool.DeadlineExceededError):
        yield
    scene.link.cut()
    meanwhile()
    refused = scene.link.refused_count
    wait_until(lambda: scene.link.refused_count > refused, "the library to try again")
    scene.link.reroute()
    scene.link.mend()


def lose_an_allocation(scene):
    with outage(scene, REPLIES):
        scene.lease.alloc(MOST)


def lose_a_reservation(scene):
    with outage(scene, REPLIES):
        scene.device.lease(reserve_bytes=MOST, ttl=600)


def lose_a_free(scene):
    block = again(scene.lease.alloc, MOST)
    with outage(scene, REQUESTS):
        block.close()


def lose_a_release(scene):
    lease = again(scene.device.lease, reserve_bytes=MOST, ttl=600)
    with outage(scene, REQUESTS):
        lease.close()


@pytest.mark.parametrize(
    "lose", [lose_an_allocation, lose_a_reservation, lose_a_free, lose_a_release]
)
@pytest.mark.parametrize("reserves", [False, True], ids=["allocates", "reserves"])
def test_the_next_call_gets_the_room_that_a_failed_one_keeps(scene, lose, reserves):
    lose(scene)
    if reserves:
        kept = again(scene.device.lease, reserve_bytes=MOST)
    else:
        kept = again(scene.lease.alloc, MOST)
    with kept, pytest.raises(gpupool.OutOfMemoryError):
        again(scene.lease.alloc, MOST)


def test_a_lease_whose_grant_was_lost_ends_with_its_client(scene):
    lose_a_reservation(scene)
    scene.client.close()
    assert not scene.api.leases()


def push_out_all_sessions(api):
    """With more replies than a tenant's idle sessions may keep."""
    name = {"lease_id": api.lease(), "name": "filler"}
    api.OpenName(mode=OPEN_CREATE, **name)
    api.SealName(metadata=bytes(2 * MIB), **name)
    sessions = []
    for _ in range(40):
        sessions.append(api.OpenSession().session_id)
        api.stub("OpenName")(name, metadata=[("gpupool-session", f"{sessions[-1]}.1")])
    assert "FORGOTTEN" in str(api.Fence(session_id=sessions[0], epoch=1))
    api.DeleteName(name="filler")


@pytest.mark.parametrize("call", ["allocate", "hold", "open", "create"])
def test_what_a_call_made_is_given_back_after_its_session_is_forgotten(scene, call):
    api, lease = scene.api, scene.lease
    writer = api.lease()
    shared = api.allocate(writer, 1)
    api.OpenName(lease_id=writer, name="sealed", mode=OPEN_CREATE)
    api.SealName(lease_id=writer, name="sealed", allocation_ids=[shared.id])
    # More than a page stays, and the library has never heard of one of those blocks.
    kept = again(lease.alloc_many, [1] * 4096)
    wanted = {block.allocation_id for block in kept} | {api.allocate(lease.id, 1).id}

    def state():
        held = {block.id for block in api.allocations(lease_id=lease.id)}
        return held, [name.name for name in api.ListNames().names]

    def meanwhile():
        push_out_all_sessions(api)
        assert state() != (wanted, ["sealed"])

    with outage(scene, REPLIES, meanwhile):
        {
            "allocate": lambda: lease.alloc_many([1] * 4096),
            "hold": lambda: lease.hold(shared.id),
            "open": lambda: lease.open_name("sealed"),
            "create": lambda: lease.open_name("draft", "create"),
        }[call]()
    wait_until(lambda: state() == (wanted, ["sealed"]))


def test_a_call_that_is_sent_again_gets_the_room_that_its_forgotten_attempt_keeps(launch):
    daemon = launch("--backend=host", "--host-memory=64MiB")
    with (
        Proxy(daemon) as link,
        gpupool.connect(link.address, timeout=120) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        lease = client.device().lease(ttl=600)
        link.stall(REPLIES)
        allocating = pool.submit(lease.alloc, MOST)
        wait_until(lambda: daemon.api.allocations(lease_id=lease.id), "the first attempt")
        push_out_all_sessions(daemon.api)
        link.reset()
        block = allocating.result()
        held = daemon.api.allocations(lease_id=lease.id)
        assert [allocation.id for allocation in held] == [block.allocation_id]


def test_a_name_is_abandoned_even_if_the_frees_before_that_fail(host, monkeypatch):
    """In C, since no free of Python's waits for another call."""
    monkeypatch.setenv("GPUPOOL_TIMEOUT", "1s")
    monkeypatch.setenv("GPUPOOL_TTL", "600s")
    c = ctypes.CDLL(str(BUILD / "lib/libgpupool.so"))
    client, lease, block, contents = (ctypes.c_void_p() for _ in range(4))
    size = ctypes.c_size_t
    create = ctypes.byref(sized(gpupool_open_options, mode=OPEN_CREATE))
    with Proxy(host) as link:
        assert not c.gpupool_connect(link.address.encode(), None, ctypes.byref(client))
        assert not c.gpupool_lease_acquire(client, size(0), None, ctypes.byref(lease))
        assert not c.gpupool_name_open(lease, b"n", create, ctypes.byref(contents))
        assert not c.gpupool_alloc(lease, size(1), None, ctypes.byref(block))
        link.stall(REQUESTS)
        assert not c.gpupool_free(client, block)
        assert c.gpupool_name_abandon(lease, b"n")
        link.heal()
        try:
            wait_until(lambda: not host.api.ListNames().names)
        finally:
            c.gpupool_disconnect(client)
