"""gpupool drain."""

import contextlib
import json
import signal
import subprocess

import pytest

from support.paths import CLI, MIB
from support.processes import environment, library_settings, pause, wait_until
from support.trust import as_tenant, token_of, write_config
from support.wire import refused

HOST = ("--backend", "host", "--host-memory", "1GiB")


@contextlib.contextmanager
def waiting_drain(daemon, *flags):
    """Gives the command once it has said what it waits for, and that line."""
    with subprocess.Popen(
        [CLI, "drain", *flags],
        env=environment(**library_settings(daemon)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process, process.stderr.readline()
        finally:
            process.kill()


def put(daemon, name, *flags):
    assert daemon.cli("put", "-", "--name", name, *flags, stdin_text="bytes").returncode == 0


def is_serving(daemon):
    return daemon.api.Check().status == 1


def assert_gone(daemon):
    assert not (daemon.folder / "sock").exists()
    assert daemon.process.wait(timeout=60) == 0, daemon.log


@pytest.mark.transports
def test_evictable_names_do_not_hold_it_up(host):
    put(host, "cache", "--evictable")
    result = host.cli("drain")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{host.library_address} is drained, and has stopped\n"
    assert_gone(host)


def test_it_shows_what_it_waits_for_and_stops_the_daemon_once_that_has_gone(host):
    lease = host.api.lease(labels={"job": "train"})
    block = host.api.allocate(lease, MIB)
    put(host, "model")
    put(host, "cache", "--evictable")
    with waiting_drain(host, "--json") as (drain, first_line):
        assert first_line.endswith(": waiting for 1 lease and 1 name\n")
        assert [drain.stderr.readline() for _ in range(2)] == [
            f"  lease {lease} of default, 1MiB on device 0: job=train\n",
            "  name model of default, 5B on device 0: kept until it is deleted\n",
        ]
        with refused("UNAVAILABLE", "shutting down", "SHUTTING_DOWN"):
            host.api.allocate(lease, MIB)
        host.api.write(block, b"last words")
        host.api.ReleaseLease(lease_id=lease)
        assert drain.stderr.readline().endswith(": waiting for 0 leases and 1 name\n")
        host.api.DeleteName(name="model")
        assert drain.wait(timeout=60) == 0
        (server,) = json.load(drain.stdout)["servers"]
    assert (server["stopped"], server["leases"], server["names"]) == (True, [], [])
    assert_gone(host)


@pytest.mark.parametrize("wait", ["0", "200ms"])
def test_a_drain_that_gives_up_leaves_the_daemon_serving(host, wait):
    put(host, "model")
    result = host.cli("drain", "--wait", wait, "--json")
    assert result.returncode == 1 and "giving up on 0 leases and 1 name" in result.stderr
    report = json.loads(result.stdout)
    (server,), (error,) = report["servers"], report["errors"]
    assert not server["stopped"] and [name["name"] for name in server["names"]] == ["model"]
    assert error["reason"] == "WRONG_STATE" and "--force" in error["message"]
    assert is_serving(host) and host.cli("get", "model", "-").stdout == "bytes"


@pytest.mark.parametrize("flags", [(), ("--force", "--wait=1h")], ids=["plain", "forced"])
def test_an_interrupted_drain_leaves_the_daemon_serving(host, flags):
    lease = host.api.lease()
    with waiting_drain(host, *flags) as (drain, _):
        assert not is_serving(host)
        drain.send_signal(signal.SIGINT)
        assert drain.wait(timeout=60) == -signal.SIGINT
        assert "serves again" in drain.stderr.read()
    host.api.allocate(lease, MIB)


def test_a_drain_that_is_killed_runs_out(host):
    lease = host.api.lease()
    with waiting_drain(host) as (drain, _):
        assert not is_serving(host)
        drain.kill()
    wait_until(lambda: is_serving(host))
    host.api.allocate(lease, MIB)


@pytest.mark.parametrize("flags", [(), ("--wait=200ms",)], ids=["at_once", "after_a_wait"])
def test_force_lists_what_it_discards(fake, flags):
    daemon = fake("t4,t4")
    lease = daemon.api.lease(device="1")
    put(daemon, "model", "--device=0")
    result = daemon.cli("drain", "--force", *flags)
    assert result.returncode == 0 and ("waiting for" in result.stderr) == bool(flags)
    assert result.stderr.partition("discarding ")[2].splitlines() == [
        "1 lease and 1 name",
        "  name model of default, 5B on device 0: kept until it is deleted",
        f"  lease {lease} of default, 0B on device 1",
    ]
    assert result.stdout.endswith(" has discarded 1 lease and 1 name, and has stopped\n")
    assert_gone(daemon)


@pytest.mark.parametrize("failed", [0, 1])
def test_a_failed_gpu_does_not_stand_in_the_way(fake, failed):
    daemon = fake("t4,t4", FAKE_CUDA_FAULTS=f"cuDevicePrimaryCtxRetain:{failed + 1}:999")
    assert daemon.json("devices")["devices"][failed]["unavailable_reason"]
    lease = daemon.api.lease(device=str(1 - failed))
    (server,) = daemon.json("drain", "--force")["servers"]
    assert [each["id"] for each in server["leases"]] == [lease]
    assert_gone(daemon)


def test_it_leaves_the_vault_empty(kept, vault):
    put(kept, "cache", "--evictable")
    assert vault.memfd_count()
    assert kept.cli("drain").returncode == 0
    assert vault.memfd_count() == 0
    assert_gone(kept)
    assert kept.start().json("names")["names"] == []


@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL])
def test_it_fails_and_discards_nothing_while_the_vault_is_silent(kept, vault, end):
    put(kept, "cache", "--evictable")
    pause(vault.process)
    for flags in ([], ["--force"]):
        result = kept.cli("drain", *flags)
        assert result.returncode == 1 and "the vault does not answer" in result.stderr
        assert is_serving(kept)
    vault.process.send_signal(end)
    if end == signal.SIGCONT:
        wait_until(lambda: not kept.api.ListDevices().vault_shortfall, "the vault")
        kept.restart()
        assert len(kept.json("names")["names"]) == 1
    else:
        vault.kill()
    assert kept.cli("drain").returncode == 0
    assert_gone(kept)


def test_it_goes_on_after_a_restart_of_the_daemon(kept):
    lease = kept.api.lease()
    with waiting_drain(kept) as (drain, _):
        drain.stderr.readline()
        pause(drain)
        kept.restart()
        drain.send_signal(signal.SIGCONT)
        wait_until(lambda: not is_serving(kept))
        kept.api.ReleaseLease(lease_id=lease)
        assert drain.wait(timeout=60) == 0, drain.stderr.read()
    assert_gone(kept)


def test_it_never_drains_a_fleet(launch):
    first, second = (launch(*HOST, "--listen", "127.0.0.1:0") for _ in range(2))
    both = f"{first.address},{second.address}"
    for servers in (both, f"dns:{first.tcp_address}"):
        result = first.cli("drain", "--force", GPUPOOL_SERVERS=servers)
        assert result.returncode == 2 and "name one with --server" in result.stderr
    assert first.cli("drain", "--server", second.address, GPUPOOL_SERVERS=both).returncode == 0
    assert_gone(second)
    assert is_serving(first)


def test_it_is_for_admins_who_see_every_tenants_data(launch, folder):
    config = write_config(folder / "ini", {"vision": {}, "boss": {"role": "admin"}})
    daemon = launch(*HOST, "--config", config)
    lease = as_tenant(daemon, "vision").lease()
    result = daemon.cli("drain", "--force", GPUPOOL_TOKEN=token_of("vision"))
    assert result.returncode == 1 and "role admin" in result.stderr and is_serving(daemon)
    result = daemon.cli("drain", "--force", "--json", GPUPOOL_TOKEN=token_of("boss"))
    (server,) = json.loads(result.stdout)["servers"]
    assert [(each["id"], each["tenant"]) for each in server["leases"]] == [(lease, "vision")]
    assert_gone(daemon)


def test_a_server_that_is_not_there_is_not_called_drained(host):
    host.stop()
    assert host.cli("drain").returncode == 3
