"""Starting and stopping gpupoold, and its listeners."""

import grp
import os
import socket
import stat
import subprocess

import pytest

from support.paths import BUILD, CLI, DAEMON, MIB
from support.processes import environment, pause, run, wait_until
from support.wire import Api, span

HOST = ("--backend", "host")


def test_a_second_daemon_on_the_same_address_is_refused(launch):
    first = launch(*HOST, "--listen", "127.0.0.1:0")
    instance = first.api.ListDevices().instance_id
    for address in (first.address, first.tcp_address):
        second = run(DAEMON, *HOST, "--listen", address)
        assert second.returncode == 1 and "already in use" in second.stderr
        assert Api(address).ListDevices().instance_id == instance


def test_a_killed_daemons_socket_is_taken_over(host):
    before = host.api.ListDevices()
    host.kill()
    after = host.start().api.ListDevices()
    assert after.instance_id != before.instance_id
    assert after.devices[0].properties.uuid == before.devices[0].properties.uuid


def test_no_file_and_no_other_programs_socket_is_replaced(folder):
    (folder / "file").write_text("precious")
    assert "not a socket" in run(DAEMON, *HOST, "--listen", folder / "file").stderr
    assert (folder / "file").read_text() == "precious"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(folder / "other"))
        other.listen()
        assert "already in use" in run(DAEMON, *HOST, "--listen", folder / "other").stderr
    assert sorted(path.name for path in folder.iterdir()) == ["file", "other"]


def test_the_socket_is_for_its_owner_and_group(launch, folder):
    group = grp.getgrnam("daemon").gr_gid if os.geteuid() == 0 else os.getegid()
    path = folder / "new/odd ?#%41.sock"
    launch(*HOST, "--listen", path, "--socket-group", group)
    for made, mode in ((path, 0o660), (path.parent, 0o750)):
        assert (stat.S_IMODE(made.stat().st_mode), made.stat().st_gid) == (mode, group)
    assert run(CLI, "health", "--server", path).returncode == 0


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_a_listener_beyond_loopback_needs_insecure(address):
    result = run(DAEMON, *HOST, "--listen", address)
    assert result.returncode == 2 and "--insecure" in result.stderr


def test_insecure_allows_any_address(folder):
    alone = ["unshare", "--net", "--map-root-user"]
    if run(*alone, "true").returncode != 0:
        pytest.skip("cannot make a network namespace")
    command = [*alone, DAEMON, *HOST, "--listen", "0.0.0.0:7411", "--insecure"]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("listening on 0.0.0.0:7411" in line for line in daemon.stderr)
        finally:
            daemon.terminate()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host-memory", "lots"], '--host-memory: "lots" is not a size'),
        (["--host-memory", "1KiB"], "from 2MiB"),
        (["--idle-trim", "60"], "is not a duration"),
        (["--backend", "rocm"], "auto, cuda or host"),
        (["--listen", "a:b"], "is not an address"),
        (["--socket-group", "no such group"], "there is no group"),
        (["--listen"], "needs a value"),
        (["--frobnicate"], "unknown flag --frobnicate"),
        (["--head", "1GiB"], "unknown flag --head"),
        (["extra"], "unexpected argument"),
    ],
)
def test_wrong_usage(flags, words):
    result = run(DAEMON, *flags)
    assert result.returncode == 2 and words in result.stderr


def test_sigterm_ends_calls_and_gives_everything_back(daemon):
    block = daemon.api.allocate(daemon.api.lease(), 512 * MIB)
    daemon.api.write(block, b"dirty")
    reading = daemon.api.Read(ranges=[span(block)])
    next(reading)
    daemon.stop()
    assert "exiting without it" not in daemon.log
    assert [path.name for path in daemon.folder.iterdir()] == ["log"]


def test_a_stopped_client_does_not_hold_up_the_shutdown(host):
    settings = environment(GPUPOOL_SERVERS=host.address)
    with subprocess.Popen([BUILD / "examples/hold"], env=settings) as client:
        try:
            wait_until(lambda: host.api.stats().num_allocs)
            pause(client)
            host.stop()
        finally:
            client.kill()


def test_the_node_name_is_told_to_clients_and_tells_host_devices_apart(host):
    before = host.api.ListDevices()
    host.stop()
    host.command += ["--node-name", " gpu-7 "]
    after = host.start().api.ListDevices()
    assert (before.node_name, after.node_name) == (os.uname().nodename, "gpu-7")
    assert before.devices[0].properties.uuid != after.devices[0].properties.uuid
