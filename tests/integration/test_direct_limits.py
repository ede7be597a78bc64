"""What a direct client does wrong, or too much, costs only that client."""

import os
import resource
import signal

import pytest

from support import direct as protocol
from support.direct import (
    ANSWER,
    CALL,
    CODES,
    DATA,
    USE_RING,
    Ring,
    call_frame,
    data_frames,
    frame,
    hangs_up,
    hello,
    on_direct_transports,
    turned_down,
)
from support.paths import IS_CONDA_BUILD, MIB
from support.processes import pause, tool, wait_until
from support.trust import as_tenant, events, token_of, write_config
from support.wire import span

HOST = ("--backend=host", "--host-memory=64MiB", "--metrics=127.0.0.1:0", "--log-format=json")
GREEDY, MODEST = token_of("greedy"), token_of("modest")
MAX_RINGS, MAX_DIRECT_CONNECTIONS = 256, 4096
OPEN = 'connections{protocol="direct"}'


@pytest.fixture
def with_tenants(launch, folder):
    config = write_config(folder / "config", {"greedy": {}, "modest": {}})
    return lambda *prefix: launch(*HOST, "--config", config, prefix=prefix)


def new_block(daemon, tenant, size):
    api = as_tenant(daemon, tenant)
    return api.allocate(api.lease(), size)


@on_direct_transports
def test_a_bad_frame_costs_its_connection_and_is_counted(with_tenants, direct):
    daemon = with_tenants()
    bystander, block = direct(daemon, GREEDY), new_block(daemon, "greedy", 2 * MIB)
    write = call_frame("Write", ranges=[span(block, 0, 4)])
    bad_hellos = [hello(magic=b"\x89gpupool/2\r\n\r\n"), hello("x" * 4097)]
    bad_frames = [
        *(frame(kind, code=CODES["GetMemoryStats"]) for kind in (0, DATA, ANSWER, USE_RING, 255)),
        *(frame(CALL, code=code) for code in (0, 63, 64, 255)),
        frame(CALL, code=CODES["Allocate"], size=4096 * 32 + 1),
        frame(CALL, code=CODES["Read"], size=2**32 - 32),
        frame(CALL, bytes(31), CODES["Write"]),
        write + write,
        write + data_frames(b"12345"),
        call_frame("Write", ranges=[span(block)]) + frame(DATA, size=MIB + 1),
    ]
    for bad in bad_hellos:
        with protocol.dial(daemon) as link:
            link.sendall(bad)
            assert hangs_up(link), bad
    for bad in bad_frames:
        connection = direct(daemon, GREEDY)
        connection.send(bad)
        assert connection.is_hung_up_on(), bad

    assert daemon.sample("direct_bad_frames_total") == len(bad_hellos + bad_frames)
    assert "hello" in events(daemon, "bad_frame")[0]["reason"]
    wait_until(lambda: daemon.sample(OPEN) == 1)
    bystander.send(frame(CALL, b"\xff", CODES["Allocate"]))
    with turned_down("INVALID_ARGUMENT"):
        bystander.result("Allocate")
    assert bystander.read(block, 0, 8) == bytes(8)


@pytest.mark.transports("ring")
def test_a_corrupted_ring_is_taken_back(with_tenants, direct):
    daemon = with_tenants()
    bystander, block = direct(daemon, GREEDY), new_block(daemon, "greedy", 2 * MIB)
    bystander.write(block, b"\1" * 2 * MIB)
    lies = [
        (Ring.WRITTEN, lambda ring: ring.written + Ring.QUEUE_BYTES + 1),
        (Ring.WRITTEN, lambda ring: ring.written - 1),
        (Ring.WRITTEN, lambda ring: 2**63),
        (Ring.READ, lambda ring: 2**40),
        (Ring.IS_REVOKED, lambda ring: 1),
    ]
    for sign, position in lies:
        connection = direct(daemon, GREEDY)
        ring = connection.ring
        connection.stats()
        ring.tell(sign, position(ring))
        if sign == Ring.READ:  # The daemon looks at that only once its queue is full.
            connection.send(call_frame("Read", ranges=[span(block)]))
        assert hangs_up(connection.socket)
        wait_until(lambda: daemon.sample("direct_rings") == 1)
        # The client still has it mapped, but only its signs take memory.
        assert os.fstat(ring.descriptor).st_blocks * 512 <= resource.getpagesize()

    assert daemon.sample("direct_bad_frames_total") == len(lies)
    wait_until(lambda: len(events(daemon, "bad_frame")) == len(lies))
    assert {each["reason"] for each in events(daemon, "bad_frame")} == {"its ring makes no sense"}
    for size in (0, 4 * MIB):
        with pytest.raises(PermissionError):
            os.ftruncate(bystander.ring.descriptor, size)
    assert bystander.read(block, 0, 2) == b"\1\1"


@pytest.mark.transports("ring")
def test_a_tenant_with_all_its_rings_stays_on_the_socket(with_tenants, direct):
    daemon = with_tenants()
    rings = [direct(daemon, GREEDY) for _ in range(MAX_RINGS)]
    late = direct(daemon, GREEDY)
    assert all(each.ring for each in rings) and not late.ring and late.stats().uuid
    assert direct(daemon, MODEST).ring
    rings[0].close()
    wait_until(lambda: daemon.sample("direct_rings") == MAX_RINGS)
    assert direct(daemon, GREEDY).ring


@pytest.mark.transports("ring")
def test_a_ring_that_is_not_taken_up_is_given_back(with_tenants):
    daemon = with_tenants()
    with protocol.dial(daemon) as link:
        link.sendall(hello(GREEDY, protocol.WITH_RING))
        link.recv(protocol.HELLO.size)
        assert daemon.sample("direct_rings") == 1
        link.sendall(call_frame("GetMemoryStats"))
        assert link.recv(2) == bytes([ANSWER, 0])
        assert daemon.sample("direct_rings") == 0


@pytest.mark.large
@pytest.mark.transports("ring")
def test_a_tenant_with_all_its_connections_is_sent_to_grpc(launch, direct):
    """Without a config all callers are one tenant, and a connection needs fewer descriptors."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # With a newer gRPC the daemon counts three descriptors for a connection, and not two.
    if limits[1] < (6 if IS_CONDA_BUILD else 4) * MAX_DIRECT_CONNECTIONS:
        pytest.skip("the limit on descriptors is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        daemon = launch(*HOST)
        crowd = [direct(daemon, wants_ring=False) for _ in range(MAX_DIRECT_CONNECTIONS)]
        assert all(each.calls for each in crowd)
        assert not direct(daemon).calls and daemon.api.lease()
        crowd[0].close()
        wait_until(lambda: direct(daemon, wants_ring=False).calls)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.transports("socket")
def test_direct_connections_give_way_to_grpcs_when_descriptors_are_short(with_tenants, direct):
    daemon = with_tenants(tool("prlimit"), "--nofile=512")
    earlier = as_tenant(daemon, "greedy")
    watch = earlier.WatchMemoryStats()
    next(watch)
    crowd = []
    while (connection := direct(daemon, GREEDY)).calls:
        crowd.append(connection)
    assert 32 < len(crowd) < 256

    newcomers = [as_tenant(daemon, tenant) for tenant in ("greedy", "modest")]
    assert all(api.lease() for api in newcomers)
    wait_until(lambda: daemon.sample(OPEN) == len(crowd) - 2)
    assert events(daemon, "connection_shed")[0]["reason"] == "over_share"
    assert next(watch) and crowd[-1].stats().live_leases == 2


@pytest.mark.transports("ring", "socket")
def test_a_small_write_passes_another_tenants_flood(with_tenants, direct):
    """On one CPU the daemon has one thread for them all. It finds every call waiting at once, and
    its counter says how many of the flood's it has served first."""
    daemon = with_tenants(tool("taskset"), "-c", str(min(os.sched_getaffinity(0))))
    theirs, mine = new_block(daemon, "greedy", 4), new_block(daemon, "modest", 4)
    crowd, modest = [direct(daemon, GREEDY) for _ in range(100)], direct(daemon, MODEST)
    for each in (*crowd, modest):
        each.stats()

    pause(daemon.process)
    for each in crowd:
        each.send((call_frame("Write", ranges=[span(theirs)]) + data_frames(b"more")) * 20)
    modest.send(call_frame("Write", ranges=[span(mine)]) + data_frames(b"mine"))
    modest.send(call_frame("GetMemoryStats"))
    daemon.process.send_signal(signal.SIGCONT)

    assert modest.result("Write").written_bytes == 4
    assert modest.result("GetMemoryStats").stats.host_to_device_transfers < len(crowd) / 2
    wait_until(lambda: modest.stats().host_to_device_transfers == 20 * len(crowd) + 1)
