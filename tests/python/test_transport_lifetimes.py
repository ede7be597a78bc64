"""The library's direct connections through restarts, new tokens, forks and idleness."""

import re
import time
from pathlib import Path

import pytest

import gpupool
from support.clients import connect
from support.direct import on_direct_transports
from support.processes import tool, wait_until
from support.python import check_python, start_python
from support.trust import reload, replace, sha256, token_of, write_config

HOST = ("--backend=host", "--host-memory=64MiB", "--metrics=127.0.0.1:0")
OPEN = 'connections{protocol="direct"}'
# The daemon's threads tick once a second while they have a reason to.
QUIET_SECONDS = 1.2
# gRPC's own, whose timers wake them about once a second on any transport.
GRPC_THREADS = r"Name:\s*(grpc|timer_manager|event_engine|lifeguard|default-execut|resolver-execut)"


def go_and_come_back(block, data):
    block.write(data)
    assert block.read() == data


@on_direct_transports
def test_a_restart_gives_the_true_errors_and_then_direct_connections_again(launch):
    daemon = launch(*HOST)
    with connect(daemon, timeout=60) as client:
        device = client.device()
        block, chosen = device.lease().alloc(3), device.transport()
        go_and_come_back(block, b"1st")
        daemon.stop()
        daemon.start()
        with pytest.raises(gpupool.LeaseLostError):
            block.read()
        go_and_come_back(device.lease().alloc(3), b"2nd")
        assert daemon.sample("direct_calls_total") >= 3

        daemon.kill()
        with pytest.raises(gpupool.UnavailableError):
            device.stats()
        daemon.start()
        wait_until(lambda: device.transport() == chosen != "grpc")
        assert device.stats().num_allocs == 0


@pytest.mark.transports("ring", "socket")
def test_a_restart_that_leaves_only_grpc_gives_the_new_daemons_answer(launch, folder):
    """The first attempt meets the old direct connection, and the second gRPC's old one."""
    daemon = launch(*HOST)
    with connect(daemon, timeout=60) as client:
        device = client.device()
        assert device.stats().num_allocs == 0
        daemon.kill()
        daemon.command += ["--config", str(write_config(folder / "config", {"ann": {}}))]
        daemon.start()
        with pytest.raises(gpupool.UnauthenticatedError):
            device.stats()


@on_direct_transports
def test_a_rotated_token_takes_new_connections_and_loses_nothing(launch, folder):
    tokens = [sha256(token_of("ann")), sha256("second")]
    config = write_config(folder / "config", {"ann": {"token_sha256": tokens}})
    file, daemon = replace(folder / "token", token_of("ann")), launch(*HOST, "--config", config)
    with connect(daemon, token_file=file, timeout=60) as client:
        block = client.device().lease().alloc(3)
        go_and_come_back(block, b"1st")
        replace(file, "second")
        write_config(config, {"ann": {"token_sha256": tokens[1]}})
        reload(daemon)
        before = daemon.sample("direct_calls_total")
        go_and_come_back(block, b"2nd")
        assert daemon.sample("direct_calls_total") >= before + 2

        write_config(config, {"ann": {"token_sha256": sha256("third")}})
        reload(daemon)
        with pytest.raises(gpupool.UnauthenticatedError):
            block.write(b"bad")
        wait_until(lambda: daemon.sample(OPEN) == 0)
        replace(file, "third")
        assert block.read() == b"2nd"


@pytest.mark.transports("ring")
def test_with_no_room_for_a_direct_connection_the_library_uses_grpc(launch, direct):
    daemon = launch(*HOST, prefix=(tool("prlimit"), "--nofile=256"))
    crowd = []
    while (connection := direct(daemon)).calls:
        crowd.append(connection)
    with connect(daemon, timeout=60) as client:
        device = client.device()
        go_and_come_back(device.lease().alloc(3), b"1st")
        assert device.transport() == "grpc"
        for connection in crowd:
            connection.close()
        wait_until(lambda: device.transport() != "grpc")


FORK = """
import warnings
warnings.simplefilter("ignore")
client = gpupool.connect()
block = client.device().lease().alloc(3)
block.write(b"1st")
if (child := os.fork()) == 0:
    assert "gpupool-ring" not in open("/proc/self/maps").read()
    try:
        block.write(b"bad")
    except gpupool.Error as error:
        print(error.status.name)
    client.close()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
print(block.read().decode())
"""


@on_direct_transports
def test_a_forked_child_neither_uses_nor_ends_its_parents_connection(launch):
    daemon = launch(*HOST)
    assert check_python(FORK, daemon).split() == ["FORKED", "1st"]
    assert daemon.sample("direct_bad_frames_total") == 0
    # After a broken connection the library would have fenced.
    assert daemon.sample('rpc_duration_seconds_count{method="Fence"}') == 0


def activity(pid):
    """Of each thread: how often it has slept or been put aside, or None while it runs."""
    found = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            status = (task / "status").read_text()
        except (FileNotFoundError, ProcessLookupError):
            continue
        if re.match(GRPC_THREADS, status):
            continue
        switches = sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", status)))
        found[task.name] = switches if re.search(r"State:\s*S", status) else None
    return found


def asleep_activity(pid):
    return wait_until(lambda: None not in (found := activity(pid)).values() and found)


ASK_AND_IDLE = """
block = gpupool.connect().device().lease(ttl=3600).alloc(1)
block.write(b"x")
print()
for _ in sys.stdin:
    block.read()
    print()
"""


@pytest.mark.transports("ring", "tls")
def test_an_idle_client_and_its_thread_in_the_daemon_never_wake(launch):
    daemon = launch(*HOST)
    with start_python(ASK_AND_IDLE, daemon) as client:
        client.stdout.readline()
        before = asleep_activity(daemon.process.pid)
        for _ in range(50):
            print(file=client.stdin, flush=True)
            assert client.stdout.readline()
            after = asleep_activity(daemon.process.pid)
        assert daemon.sample("direct_calls_total") > 50
        server = max(before.keys() & after.keys(), key=lambda id_: after[id_] - before[id_])
        assert after[server] - before[server] >= 50

        def look():
            return activity(daemon.process.pid)[server], *activity(client.pid).values()

        def stays_asleep():
            first = look()
            time.sleep(QUIET_SECONDS)
            return None not in first and look() == first

        wait_until(stays_asleep, "a while with no wake-up", timeout=30)
        assert client.communicate() == ("", "")
