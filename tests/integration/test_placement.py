"""gpupool_list_fits and gpupool_reserve."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.fleet import Puppet, fleet
from support.paths import GIB, MIB
from support.processes import pause, run_scenario, wait_until
from support.proxy import REQUESTS, Proxy
from support.trust import token_of, write_config


@pytest.fixture
def puppet():
    with Puppet() as puppet:
        yield puppet


@pytest.fixture
def hosts(launch):
    """Starts a daemon for each size in MiB."""
    return lambda *sizes, flags=(): [
        launch("--backend", "host", "--host-memory", size * MIB, *flags) for size in sizes
    ]


def connect(puppet, daemons, **options):
    puppet.do("connect", servers=",".join(daemon.address for daemon in daemons), **options)


def rooms(puppet, size, **options):
    """Each fit's ordinal, and its room in MiB."""
    rows = puppet.do("fit", size=size, **options)
    return [(int(row[3]), int(row[4]) // MIB) for row in rows if row[1] == "OK"]


def fitting(puppet, size, **options):
    return sorted(ordinal for ordinal, _ in rooms(puppet, size, **options))


def reserve(puppet, size, **options):
    return [int(ordinal) for (ordinal,) in puppet.do("reserve", size=size, **options)]


def test_the_tightest_device_comes_first(hosts, puppet):
    daemons = hosts(128, 32, 64)
    connect(puppet, daemons)
    assert rooms(puppet, 32 * MIB) == [(1, 32), (2, 64), (0, 128)]
    assert rooms(puppet, 32 * MIB + 1) == [(2, 64), (0, 128)]
    assert reserve(puppet, 32 * MIB + 1) == [2]
    assert rooms(puppet, MIB) == [(2, 30), (1, 32), (0, 128)]
    assert reserve(puppet, 32 * MIB, count=2) == [1, 0]

    most = f"cannot reserve 98MiB: the most room is 96MiB, on device 0 of {daemons[0].address}"
    puppet.fails("OUT_OF_MEMORY", most, "reserve", size=97 * MIB)
    puppet.fails("OUT_OF_MEMORY", "it fits on only 2", "reserve", size=MIB, count=3)
    assert rooms(puppet, MIB, count=3) == []
    assert [len(daemon.api.leases()) for daemon in daemons] == [1, 1, 1]
    puppet.fails("NOT_FOUND", "has 128MiB in all", "reserve", size=GIB)
    puppet.fails("NOT_FOUND", "only 3 could hold it", "reserve", size=MIB, count=4)


def test_conditions(fake, puppet):
    mixed, pair = fake("t4,h100"), fake("a100,a100")
    connect(puppet, [mixed, pair])
    assert fitting(puppet, GIB, major=7, minor=5) == [0, 1, 2, 3]
    assert fitting(puppet, GIB, major=7, minor=6) == fitting(puppet, GIB, bf16=1) == [1, 2, 3]
    assert fitting(puppet, GIB, major=8, minor=1) == fitting(puppet, GIB, fp8=1) == [1]
    assert fitting(puppet, GIB, name="a100") == [2, 3]
    assert fitting(puppet, GIB, bf16=1, count=2, same_host=1) == [2, 3]
    assert reserve(puppet, GIB, count=2, same_host=1) == [0, 1]
    assert reserve(puppet, GIB, count=2, same_host=1, bf16=1) == [2, 3]
    puppet.fails("NOT_FOUND", "2 on any one server", "reserve", size=GIB, count=3, same_host=1)
    puppet.fails("NOT_FOUND", "no device meets the conditions", "reserve", size=GIB, major=99)

    uuid = mixed.api.ListDevices().devices[1].properties.uuid
    assert reserve(puppet, GIB, device=f" {uuid.lower()} ", fp8=1) == [1]
    for verb in ("fit", "reserve"):
        puppet.fails("NOT_FOUND", 'no device "nope"', verb, size=GIB, device="nope")
        puppet.fails("INVALID_ARGUMENT", "by its UUID", verb, size=GIB, device=1)
        puppet.fails("INVALID_ARGUMENT", "more than any device", verb, size=2**64 - 1)
    puppet.fails("INVALID_ARGUMENT", "0 bytes", "reserve", size=0)
    connect(puppet, [pair])
    assert reserve(puppet, GIB, device=1) == [1]


def test_one_daemon_at_two_addresses_counts_once(hosts, puppet):
    (daemon,) = hosts(64, flags=("--listen", "127.0.0.1:0"))
    puppet.do("connect", servers=f"{daemon.tcp_address},{daemon.address}")
    assert puppet.statuses("fit", size=MIB) == {daemon.address: "OK"}
    puppet.fails("NOT_FOUND", "only 1 could hold it", "reserve", size=MIB, count=2)


def test_silent_servers_are_reported_and_passed_over(hosts, puppet):
    hung, dead, well = daemons = hosts(32, 32, 64)
    pause(hung.process)
    dead.stop()
    connect(puppet, daemons, timeout_ms=1000)
    assert list(puppet.statuses("fit", size=MIB).items()) == [
        (well.address, "OK"),
        (hung.address, "DEADLINE_EXCEEDED"),
        (dead.address, "UNAVAILABLE"),
    ]
    connect(puppet, daemons[1:])
    assert reserve(puppet, 64 * MIB) == [1]
    puppet.fails("OUT_OF_MEMORY", f"no answer from 1 server ({dead.address}", "reserve", size=MIB)
    connect(puppet, [dead])
    puppet.fails("UNAVAILABLE", "is gpupoold running?", "reserve", size=MIB)


def test_a_server_that_hung_up_on_a_slow_connection_is_asked_again(hosts, puppet):
    """A client on a busy machine may take longer to speak than the daemon waits."""
    (daemon,) = hosts(64)
    with Proxy(daemon) as link, ThreadPoolExecutor(1) as pool:
        link.stall(REQUESTS)
        connect(puppet, [link], timeout_ms=120_000)
        reserving = pool.submit(reserve, puppet, MIB)
        wait_until(lambda: link.held_bytes(REQUESTS), "the client's first bytes")
        link.reroute()
        assert reserving.result() == [0]
        assert "its handshake took too long" in daemon.log
        puppet.do("release")


def test_a_hung_server_is_left_out_of_later_looks(hosts, folder, puppet):
    config = write_config(folder / "config", {"eye": {"role": "observer"}})
    (daemon,) = hosts(64, flags=("--config", config))
    with socket.create_server(f"{folder}/mute", family=socket.AF_UNIX) as mute:
        servers = f"{folder}/mute,{daemon.address}"
        puppet.do("connect", servers=servers, token=token_of("eye"), timeout_ms=1000)
        # It fits and is refused, so the library looks again. A timeout ends a connection.
        puppet.fails("PERMISSION_DENIED", "", "reserve", size=MIB)
        mute.setblocking(False)
        mute.accept()[0].close()
        with pytest.raises(BlockingIOError):
            mute.accept()


def test_quotas_and_roles(hosts, folder, puppet):
    tenants = {
        "red": {"role": "user", "quota": "20MiB"},
        "boss": {"role": "admin"},
        "eye": {"role": "observer"},
    }
    daemons = hosts(64, flags=("--config", write_config(folder / "config", tenants)))
    for token, options in (("red", {}), ("boss", {"tenant": "red"})):
        connect(puppet, daemons, token=token_of(token))
        assert rooms(puppet, MIB, **options) == [(0, 20)]
        reserve(puppet, 12 * MIB, **options)
        puppet.fails("QUOTA_EXCEEDED", "leaves 8MiB", "reserve", size=12 * MIB, **options)
        reserve(puppet, 8 * MIB, **options)
        puppet.fails("QUOTA_EXCEEDED", "leaves 0B", "reserve", size=MIB, **options)
    assert rooms(puppet, MIB) == [(0, 44)]
    assert "nobody" in puppet.ask("reserve", size=MIB, tenant="nobody").message

    connect(puppet, daemons, token=token_of("red"))
    puppet.fails("PERMISSION_DENIED", "", "reserve", size=MIB, tenant="boss")
    connect(puppet, daemons, token=token_of("eye"))
    puppet.fails("PERMISSION_DENIED", "", "reserve", size=MIB)


def test_a_draining_server_is_passed_over(hosts, puppet):
    draining, _ = daemons = hosts(32, 64, flags=("--drain-timeout", "1m"))
    connect(puppet, daemons)
    puppet.do("lease", device=0)
    draining.process.terminate()
    wait_until(lambda: rooms(puppet, MIB) == [(1, 64)], "the drain")
    assert reserve(puppet, 64 * MIB) == [1]
    puppet.fails("OUT_OF_MEMORY", "has room, but is shutting down", "reserve", size=MIB)
    puppet.do("release")


@pytest.mark.parametrize(
    ("scenario", "size"),
    [("racers_want_twice_the_fleet", 32), ("one_of_the_rivals_for_several_devices_wins", 3)],
)
def test_races(folder, scenario, size):
    with fleet(folder, size, "--host-memory", "64MiB") as daemons:
        servers = ",".join(daemon.tcp_address for daemon in daemons)
        run_scenario(
            scenario, daemons[0], GPUPOOL_SERVERS=servers, GPUPOOL_TIMEOUT="2m", GPUPOOL_TTL="10m"
        )
        for daemon in daemons:
            assert daemon.api.leases() == []
            assert daemon.api.stats().promised_bytes == 0
