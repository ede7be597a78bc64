"""gpupool fit and run."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import pytest

from support.paths import CLI, FAKE_CUDA, GIB, MIB
from support.processes import environment, fake_driver, run, wait_until

SHOW = ["sh", "-c", 'echo "${CUDA_VISIBLE_DEVICES-unset}|$GPUPOOL_LEASES|$GPUPOOL_SERVERS"']
PYTHON = [sys.executable, "-S", "-u", "-c"]


@contextlib.contextmanager
def running(daemon, *words, prefix=(), stdin=subprocess.PIPE, **settings):
    with subprocess.Popen(
        [*prefix, CLI, "run", "--server", daemon.address, *map(str, words)],
        env=environment(**settings),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


def test_fit_lists_the_tightest_first(fake, folder):
    one, two = fake("h100,t4"), fake("a100")
    both = ["--server", one.address, "--server", two.address]

    def models(*words):
        devices = one.json("fit", *words, *both)["devices"]
        assert [d["room_bytes"] for d in devices] == sorted(d["room_bytes"] for d in devices)
        return {model for d in devices for model in ("H100", "T4", "A100") if model in d["name"]}

    assert models("1GiB") == {"T4", "A100", "H100"}
    assert models("20 GiB") == models("1Gi", "--bf16") == {"A100", "H100"}
    assert models("1", "--compute-capability", "sm_80") == {"A100", "H100"}
    assert models("1", "--fp8") == models("1", "--compute-capability=8.6") == {"H100"}
    assert models("1", "--name", "t4") == {"T4"}
    assert models("1GiB", "--count", 2, "--same-host") == {"T4", "H100"}
    for words, reason in [
        (["1TiB"], "1TiB fits nowhere: the most room is"),
        (["1", "--name", "v100"], "no working device meets the conditions"),
        (["20GiB", "--count", 3], "it fits on only 2"),
        (["20GiB", "--count", 2, "--same-host"], "not on 2 of one server"),
    ]:
        result = one.cli("fit", *words, *both)
        assert (result.returncode, result.stdout) == (1, "") and reason in result.stderr
    assert one.api.stats("0").leases_granted == 0

    dead = ["--server", folder / "none"]
    partial = one.cli("fit", "1GiB", *both, *dead)
    assert (partial.returncode, len(partial.stdout.splitlines())) == (1, 4)
    assert [one.cli("fit", "1TiB", *s).returncode for s in (both + dead, dead)] == [1, 3]


def test_the_command_is_told_where_its_memory_is(fake):
    daemon = fake("t4,h100,a100")
    uuids = {daemon.api.stats(index).uuid for index in "12"}
    command = [*SHOW[:2], SHOW[2] + "; read line"]
    with running(daemon, "--reserve=20GiB", "--count=2", "--", *command) as process:
        gpus, leases, servers = process.stdout.readline().strip().split("|")
        held = {lease.device: lease for lease in daemon.api.leases()}
        assert set(gpus.split(",")) == uuids and servers == daemon.address
        assert leases == ",".join(f"{held[gpu].id}@{daemon.address}" for gpu in gpus.split(","))
        assert {(x.reserve_bytes, x.external, x.labels["command"]) for x in held.values()} == {
            (20 * GIB, True, "sh")
        }
        assert daemon.cli("leases").stdout.count("20GiB,external") == 2
        assert "promised 20GiB" in daemon.cli("top").stdout
        assert process.communicate("\n")[0] == "" and process.returncode == 0
    assert daemon.api.leases() == []


def test_a_remote_reservation_is_the_parent_of_the_commands_leases(host, monkeypatch):
    monkeypatch.chdir(host.folder)
    (host.folder / "trace").write_text("a 1 900MiB\n")
    script = f"cd /; {CLI} replay {host.folder}/trace >&2 && {SHOW[2]}"
    words = ["--reserve", "1GiB", "--remote", "--json", "--server", "./sock", "sh", "-c", script]
    result = host.cli("run", *words, CUDA_VISIBLE_DEVICES="mine")
    assert result.returncode == 0 and result.stdout.startswith("mine|"), result.stderr
    (lease,) = json.JSONDecoder().raw_decode(result.stderr)[0]["leases"]
    assert f"|{lease['id']}@" in result.stdout


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", 'test "$1$2" = --json--help && exit 7', "sh", "--json", "--help"], 7),
        (["sh", "-c", "kill -TERM $$"], -signal.SIGTERM),
        (["no-such-program"], 127),
        (["./no/such/file"], 127),
        (["/dev/null"], 126),
    ],
)
def test_the_status_is_the_commands(host, command, status):
    result = host.cli("run", "--reserve", "1MiB", "--", *command)
    assert (result.returncode, result.stdout, host.api.leases()) == (status, "", [])


def test_the_command_inherits_only_what_it_would_from_a_shell(host):
    probe = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"
    direct, wrapped = (
        run("nohup", *prefix, "sh", "-c", probe, GPUPOOL_SERVERS=host.address).stdout
        for prefix in ([], [CLI, "run", "--reserve", "1"])
    )
    assert "SigIgn" in direct and wrapped == direct


def test_without_room_nothing_runs(host, folder):
    host.api.allocate(host.api.lease(), 600 * MIB)
    for flags, status, reason in [
        (["--reserve=600MiB"], 1, "the most room is"),
        (["--reserve=600MiB", "--wait=50ms"], 1, "gave up after 50ms"),
        (["--reserve=2GiB", "--wait=1h"], 1, "1GiB in all"),
        (["--reserve=1", "--server", folder / "none"], 3, "cannot reach"),
    ]:
        result = host.cli("run", *flags, "echo", "ran")
        assert (result.returncode, result.stdout) == (status, "") and reason in result.stderr


def test_waiting_ends_with_room_or_with_ctrl_c(host):
    block = host.api.allocate(host.api.lease(), 600 * MIB)
    words = ["--reserve=600MiB", "--wait=1h", "echo", "ran"]
    with running(host, *words) as patient, running(host, *words) as interrupted:
        assert all("waiting up to 1h" in p.stderr.readline() for p in (patient, interrupted))
        interrupted.send_signal(signal.SIGINT)
        assert (interrupted.stdout.read(), interrupted.wait()) == ("", -signal.SIGINT)
        host.api.free(block)
        assert (patient.stdout.read(), patient.wait()) == ("ran\n", 0)


LIST_SIGNALS = """
import signal
wanted = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready")
while True:
    print(signal.Signals(number := signal.sigwait(wanted)).name)
    if number == signal.SIGHUP:
        raise SystemExit(5)
"""


def test_each_signal_arrives_once(host):
    ours, theirs = pty.openpty()
    words = ["--reserve=1", *PYTHON, LIST_SIGNALS]
    with running(host, *words, prefix=["setsid", "--ctty"], stdin=theirs) as process:
        assert process.stdout.readline() == "ready\n"
        # Stopped, it sees Ctrl-C only after the command has, so a second one would not merge.
        process.send_signal(signal.SIGSTOP)
        os.write(ours, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGCONT)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            process.send_signal(number)
            assert process.stdout.readline() == f"{number.name}\n"
        os.close(ours)
        assert (process.stdout.read(), process.wait()) == ("SIGHUP\n", 5)
    os.close(theirs)
    assert host.api.leases() == []


# The grandchild ignores SIGTERM, and is in a session of its own.
FAMILY = """trap 'echo polite; exit 0' TERM
    setsid sh -c 'trap "" TERM; echo $$; exec sleep 600' & wait"""


def test_a_lost_lease_stops_the_command_and_its_descendants(host):
    with running(
        host, "--reserve=1", "--grace=1s", "sh", "-c", FAMILY, GPUPOOL_TTL="2s"
    ) as process:
        grandchild = int(process.stdout.readline())
        host.json("revoke", host.api.leases()[0].id)
        output, errors = process.communicate()
    assert (output, process.returncode, is_alive(grandchild)) == ("polite\n", 1, False)
    assert "stopping the command" in errors


def test_the_command_may_go_on_without_its_lease(host):
    words = ["--reserve=1", "--on-lost=continue", "sh", "-c", "echo; read status; exit $status"]
    with running(host, *words, GPUPOOL_TTL="2s") as process:
        process.stdout.readline()
        host.json("revoke", host.api.leases()[0].id)
        assert any("goes on without" in line for line in process.stderr)
        process.communicate("9\n")
    assert process.returncode == 9


def test_nothing_outlives_a_killed_run(host):
    with running(host, "--reserve=1", "--grace=0", "sh", "-c", FAMILY) as process:
        grandchild = int(process.stdout.readline())
        process.kill()
        assert "gpupool run was killed" in process.stderr.read()
    assert not is_alive(grandchild)


PLAIN_PROGRAM = """
import ctypes, sys
cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
print("ready")
for line in sys.stdin:
    print(cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(int(line))))
"""


def on_the_fake():
    """The start of a command in which Python can load the fake, even a sanitized one."""
    needed = run("ldd", FAKE_CUDA / "libcuda.so.1").stdout.split()
    sanitizers = [word for word in needed if word.startswith("/") and "libasan" in word]
    return ["env", "ASAN_OPTIONS=detect_leaks=0", f"LD_PRELOAD={':'.join(sanitizers)}"]


def test_a_plain_cuda_program_gets_all_that_was_reserved(fake, folder):
    machine = fake_driver("t4:8GiB", FAKE_CUDA_STATE=folder / "gpus")
    daemon = fake("t4:8GiB", **machine)
    api, reserved, step = daemon.api, 4 * GIB, 512 * MIB
    rival, before, is_over = api.lease(), api.stats(), threading.Event()

    def fill_the_device():
        while not is_over.wait(0.002):
            with contextlib.suppress(grpc.RpcError):
                api.allocate(rival, 128 * MIB)

    def take(size):
        free = api.stats().device_free_bytes
        print(size, file=process.stdin, flush=True)
        assert process.stdout.readline() == "0\n"
        wait_until(lambda: api.stats().device_free_bytes <= free - size)

    words = ["--reserve", reserved, "--", *on_the_fake(), *PYTHON, PLAIN_PROGRAM]
    with running(daemon, *words, **machine) as process:
        assert process.stdout.readline() == "ready\n"
        for _ in range(2):
            take(step)
            stats = api.stats()
            assert stats.available_bytes == before.available_bytes - reserved
            drawn = before.device_free_bytes - stats.device_free_bytes
            assert drawn >= step and stats.promised_bytes == reserved - drawn

        filler = threading.Thread(target=fill_the_device)
        filler.start()
        try:
            wait_until(lambda: api.stats().num_oom)
            take(reserved - 2 * step)
        finally:
            is_over.set()
            filler.join()
        assert api.stats().active_bytes > before.available_bytes - reserved - 128 * MIB
        process.communicate()
    assert process.returncode == 0
    wait_until(lambda: api.stats().available_bytes >= reserved)
