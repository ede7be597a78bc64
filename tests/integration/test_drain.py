"""Between SIGTERM and the end, with --drain-timeout."""

import signal
import socket

import pytest

from support.paths import MIB
from support.processes import wait_until
from support.wire import refused

HOST = ("--backend", "host", "--host-memory", "1GiB")


def begin_drain(daemon):
    daemon.process.terminate()
    wait_until(lambda: "draining" in daemon.log)


def test_it_serves_what_is_held_until_that_is_released(launch):
    daemon = launch(*HOST, "--drain-timeout", "1h")
    api = daemon.api
    lease = api.lease()
    block = api.allocate(lease, MIB)
    begin_drain(daemon)

    assert (api.Check().status, api.Check(service="liveness").status) == (2, 1)
    with refused("UNAVAILABLE", "shutting down", "SHUTTING_DOWN"):
        api.allocate(lease, MIB)
    assert not api.RenewLeases(lease_ids=[lease]).lost_lease_ids
    api.write(block, b"last words")
    assert api.read(block, 0, 10) == b"last words"
    api.ReleaseLease(lease_id=lease)
    assert daemon.process.wait(timeout=60) == 0 and "nothing is held" in daemon.log


def test_it_stops_when_the_time_is_up(launch):
    daemon = launch(*HOST, "--drain-timeout", "300ms")
    daemon.api.lease()
    daemon.stop()
    assert "the time to drain is up" in daemon.log


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_stops_it(launch, second):
    daemon = launch(*HOST, "--drain-timeout", "1h")
    daemon.api.lease()
    begin_drain(daemon)
    daemon.process.send_signal(second)
    assert daemon.process.wait(timeout=60) == 0 and f"stopping on {second.name}" in daemon.log


def test_systemd_is_asked_to_wait_for_it(launch, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(60)
        launch(*HOST, "--drain-timeout", "1h", NOTIFY_SOCKET=folder / "notify").stop()
        assert [systemd.recv(100) for _ in range(2)] == [b"READY=1", b"STOPPING=1"]
        assert int(systemd.recv(100).removeprefix(b"EXTEND_TIMEOUT_USEC=")) > 3600e6
