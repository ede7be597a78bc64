"""gpupool put, get, names and rm."""

import contextlib
import os
import pty
import random
import signal
import subprocess
from pathlib import Path

import pytest

from support.paths import CLI, MIB
from support.processes import environment, pause, run, wait_until
from support.wire import message

CREATE = 3
NASTY = 'a "b"\n\x1b[2J é'


def random_file(path, size):
    path.write_bytes(random.Random(size).randbytes(size))
    return path


@contextlib.contextmanager
def started(daemon, *words, **streams):
    command = [CLI, *map(str, words), "--server", daemon.address]
    with subprocess.Popen(command, env=environment(), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def publish(api, name, *sizes, device="", **fields):
    """Gives the lease that wrote it."""
    lease = api.lease(device=device)
    api.OpenName(lease_id=lease, name=name, mode=CREATE)
    ids = [api.allocate(lease, size).id for size in sizes]
    api.SealName(lease_id=lease, name=name, allocation_ids=ids, **fields)
    return lease


def assert_empty(api):
    assert (list(api.ListNames().names), api.leases(), api.stats().active_bytes) == ([], [], 0)


@pytest.mark.parametrize("size", [0, 17 * MIB + 1])
def test_a_file_comes_back_as_it_went(daemon, folder, size):
    source = random_file(folder / "in", size)
    (stored,) = daemon.json("put", source, "--name", NASTY)["names"]
    assert (stored["name"], stored["size_bytes"]) == (NASTY, size)
    (name,) = daemon.json("names")["names"]
    assert set(name) == {"server", *message("Name").DESCRIPTOR.fields_by_name}
    assert (name["keep"], name["allocation_count"], name["expires_in"]) == (True, size > 0, None)
    assert daemon.api.leases() == []

    result = daemon.cli("get", NASTY, folder / "out")
    assert (result.returncode, result.stderr) == (0, "") and result.stdout[:-1].isprintable()
    assert (folder / "out").read_bytes() == source.read_bytes()
    assert daemon.cli("rm", NASTY).returncode == 0
    assert_empty(daemon.api)


def test_pipes_work_both_ways(host, folder):
    source = random_file(folder / "in", 65 * MIB)
    script = f"""set -e
        cat {source} | {CLI} put - --name long >&2; {CLI} get long - | cmp - {source}
        : | {CLI} put - --name empty >&2; {CLI} get empty -
        {CLI} put /proc/version --name unsized >&2; {CLI} get unsized - | cmp - /proc/version"""
    result = run("bash", "-o", "pipefail", "-c", script, GPUPOOL_SERVERS=host.address)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr

    with started(host, "get", "long", "-", stdout=subprocess.PIPE) as get:
        get.stdout.close()
        assert get.wait() == -signal.SIGPIPE
    assert host.api.leases() == []


def test_mappable_and_the_name_show_in_allocations(host, folder):
    host.json("put", random_file(folder / "in", 100), "--name", "w", "--mappable")
    (block,) = host.json("allocations")["allocations"]
    assert (block["name"], block["mappable"], block["sealed"]) == ("w", True, True)
    row = host.cli("allocations").stdout.splitlines()[1]
    assert row.split()[2:] == ["100B", "-", "device", "-", "mappable,sealed", "(name", "w)"]
    assert "held by a name, or orphaned" in host.cli("map").stdout


def test_a_name_that_exists_is_refused(host, folder):
    publish(host.api, "sealed", 5)
    host.api.OpenName(lease_id=host.api.lease(), name="open", mode=CREATE)
    source = random_file(folder / "in", 9)
    for words, hint in [
        (["put", source, "--name", "sealed"], "gpupool rm"),
        (["put", source, "--name", "open"], "is being written"),
        (["get", "open", source], "still being written"),
        (["get", "other", source], "there is no name"),
        (["rm", "other"], "there is no name"),
        (["put", folder / "none", "--name", "x"], "No such file"),
        (["put", folder, "--name", "x"], "Is a directory"),
        (["get", "sealed", folder / "no/folder"], "cannot write"),
        (["get", "sealed", "/dev/full"], "No space left"),
    ]:
        result = host.cli(*words)
        assert (result.returncode, result.stdout) == (1, "") and hint in result.stderr
    assert (host.api.stats().num_allocs, source.stat().st_size) == (1, 9)


def test_one_of_many_racing_puts_wins(host):
    words, pipes = (
        ("put", "-", "--name", "w"),
        {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE},
    )
    with contextlib.ExitStack() as stack:
        pause(host.process)
        puts = [stack.enter_context(started(host, *words, **pipes)) for _ in range(6)]
        host.process.send_signal(signal.SIGCONT)
        wait_until(lambda: sum(put.poll() is None for put in puts) == 1)
        ends = sorted((b"is being written" in put.communicate()[1], put.returncode) for put in puts)
    assert ends == [(False, 0)] + [(True, 1)] * 5


def test_what_does_not_fit_leaves_nothing(launch, folder):
    small = launch("--backend", "host", "--host-memory", "80MiB")
    (folder / "in").touch()
    os.truncate(folder / "in", 100 * MIB)
    for source in (folder / "in", "/dev/zero"):
        result = small.cli("put", source, "--name", "big")
        assert result.returncode == 1 and "cannot allocate" in result.stderr
        assert_empty(small.api)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_put_has_shown_progress_and_leaves_nothing(host, number):
    ours, theirs = pty.openpty()
    with started(host, "put", "-", "--name", "x", stdin=subprocess.PIPE, stderr=theirs) as put:
        put.stdin.write(bytes(65 * MIB))
        assert host.api.stats().active_bytes == 64 * MIB and b"0B" in os.read(ours, 1000)
        put.send_signal(number)
        assert put.wait() == -number
    os.close(ours)
    os.close(theirs)
    assert_empty(host.api)


def has_file_open_in(process, folder):
    with contextlib.suppress(FileNotFoundError):
        descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
        return any(each.readlink().parent == folder for each in descriptors)


@pytest.mark.parametrize("fault", ["signal", "signal_while_hung", "server_dies"])
def test_a_broken_get_leaves_the_old_file(launch, folder, fault):
    daemon = launch("--backend", "host", "--host-memory", "64GiB")
    daemon.api.ReleaseLease(lease_id=publish(daemon.api, "big", 4096 * MIB))
    (folder / "out").mkdir()
    (target := folder / "out/file").write_text("old")
    with started(daemon, "get", "big", target, stderr=subprocess.DEVNULL) as get:
        wait_until(lambda: has_file_open_in(get, target.parent))
        if fault == "server_dies":
            daemon.kill()
        elif fault == "signal":
            get.terminate()
        else:
            pause(daemon.process)
            get.send_signal(signal.SIGINT)
            get.terminate()
        assert get.wait() != 0
    assert (os.listdir(target.parent), target.read_text()) == (["file"], "old")
    assert fault != "signal" or daemon.api.leases() == []


def test_names_are_sorted_for_people(host):
    for name in ("shard-10", "b", "shard-2", "a"):
        lease = publish(host.api, name, 1, keep=name == "a")
        if name != "b":
            host.api.ReleaseLease(lease_id=lease)
    rows = [row.split() for row in host.cli("names").stdout.splitlines()[1:]]
    assert [row[-1] for row in rows] == ["a", "b", "shard-2", "shard-10"]
    assert [row[3][:7] for row in rows] == ["kept", "held", "expires", "expires"]


def test_several_servers(launch, folder):
    sizes = ("64MiB", "4MiB", "16MiB")
    large, tiny, tight = (launch("--backend", "host", "--host-memory", size) for size in sizes)
    fleet = [f"--server={daemon.address}" for daemon in (large, tiny, tight)]
    source = random_file(folder / "in", 5 * MIB)
    assert large.json("put", source, "--name", "w", *fleet)["names"][0]["server"] == tight.address
    assert "exists" in large.cli("put", source, "--name", "w", *fleet).stderr
    assert large.json("get", "w", folder / "out", *fleet)["names"][0]["size_bytes"] == 5 * MIB
    piped = large.cli("put", "-", "--name", "unsized", *fleet, stdin_text="x")
    assert piped.stdout.split()[-1] == large.address

    publish(large.api, "w", 1)
    for words in (["get", "w", folder / "out"], ["rm", "w"]):
        result = large.cli(*words, *fleet)
        assert result.returncode == 1 and "is ambiguous" in result.stderr
    large.json("rm", "w", *fleet, "--device", large.api.stats().uuid)
    large.json("rm", "w", *fleet, f"--server={tight.folder}/./sock")
    assert_empty(tight.api)
