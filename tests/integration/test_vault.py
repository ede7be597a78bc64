"""gpupool-vault by itself, through an independent client of its protocol."""

import contextlib
import os
import select
import shutil
import signal
import stat
import subprocess

import pytest

from support import syscalls
from support.paths import DAEMON, VAULT
from support.processes import check, pause, run, wait_until
from support.vault import (
    BUSY,
    CLAIM,
    CLAIM_EMPTY,
    CLEAR,
    DONE,
    DROP,
    FAILED,
    NOT_EMPTY,
    PUT,
    Vault,
    Visitor,
)

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs a second user")


def put_pipe(visitor, key, number=0):
    """Gives the vault the only writing end of a pipe, and returns the other."""
    reader, writer = os.pipe()
    assert visitor.ask(PUT, key, number, writer) == (DONE, 0)
    os.close(writer)
    return open(reader, "rb", buffering=0)


def is_closed(pipe):
    return bool(select.select([pipe], [], [], 0)[0])


def close_all(items):
    for _, descriptor in items.values():
        os.close(descriptor)


def test_it_keeps_descriptors_for_the_next_daemon(vault):
    with Visitor(vault) as first:
        assert first.claim() == {}
        pipes = {key: put_pipe(first, key, key % 2) for key in range(1, 401)}
        replaced, pipes[1] = pipes[1], put_pipe(first, 1, 7)
        assert first.ask(DROP, 2) == first.ask(DROP, 2) == (DONE, 0)
        assert is_closed(replaced) and is_closed(pipes.pop(2)) and not is_closed(pipes[1])
        # It goes without reading the answers.
        first.send(DROP, 3)
        first.send(DROP, 4)
    with Visitor(vault) as second:
        items = second.claim()
        assert {key: number for key, (number, _) in items.items()} == {1: 7} | {
            key: key % 2 for key in range(5, 401)
        }
        close_all(items)
        assert second.ask(CLEAR) == (DONE, 0)
        assert all(map(is_closed, pipes.values()))


def test_the_next_daemon_waits_until_the_last_ones_process_has_exited(vault):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        with Visitor(vault) as first:
            first.claim(pidfd := syscalls.pidfd_open(process.pid))
            os.close(pidfd)
            pipe = put_pipe(first, 1)
            with Visitor(vault) as rival:
                assert rival.ask(CLAIM) == (BUSY, os.getpid())
        with Visitor(vault) as serving:
            assert serving.ask(CLAIM_EMPTY) == (NOT_EMPTY, 0)
        with Visitor(vault) as second, pipe:
            second.send(CLAIM)
            assert not select.select([second.link], [], [], 0.3)[0]
            process.stdin.close()
            assert list(second.take_list()) == [1]


def test_nonsense_is_refused_and_costs_nothing(vault):
    with Visitor(vault) as first:
        first.claim()
        pipe = put_pipe(first, 1)
        assert first.ask(99)[0] == first.ask(PUT, 2)[0] == first.ask(CLAIM)[0] == FAILED
        assert first.ask(CLEAR, version=2)[0] == FAILED
        first.link.send(b"short")
        assert first.receive()[0] == FAILED
    with Visitor(vault) as silent, Visitor(vault) as newer, Visitor(vault) as rude, pipe:
        assert newer.ask(CLAIM, version=2)[0] == rude.ask(CLEAR)[0] == silent.receive()[0] == FAILED
        assert not is_closed(pipe)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_frees_everything_but_a_hang_up_does_not(vault, number):
    with Visitor(vault) as visitor:
        visitor.claim()
        pipe = put_pipe(visitor, 1)
        vault.process.send_signal(signal.SIGHUP)
        assert visitor.ask(DROP, 2) == (DONE, 0)
    wait_until(lambda: "the daemon has gone" in vault.log)
    vault.process.send_signal(number)
    assert vault.process.wait(timeout=60) == 0 and is_closed(pipe)
    assert "frees 1 descriptors" in vault.log and os.listdir(vault.folder) == ["log"]


def test_daemons_that_come_and_change_nothing_do_not_put_keep_off(folder):
    vault = Vault(folder / "vault", "--keep", " 500MS").start()

    def visit():
        with Visitor(vault) as visitor:
            items = visitor.claim()
        close_all(items)
        return not items

    try:
        with Visitor(vault) as visitor:
            visitor.claim()
            put_pipe(visitor, 1).close()
        wait_until(visit)
    finally:
        vault.stop()


@pytest.mark.parametrize("delay", ["the vault is stopped", "the last daemon is slow to exit"])
def test_keep_does_not_run_out_on_a_daemon_that_waits(folder, delay):
    def leave_a_pipe(vault, process=None):
        with Visitor(vault) as visitor:
            visitor.claim(process)
            pipe = put_pipe(visitor, 1)
        wait_until(lambda: "the daemon has gone" in vault.log)
        return pipe

    with contextlib.ExitStack() as stack:
        vault, clock = (Vault(folder / name, "--keep", "2s").start() for name in "ab")
        stack.callback(vault.stop)
        stack.callback(clock.stop)
        last = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        stack.callback(os.close, pidfd := syscalls.pidfd_open(last.pid))
        leave_a_pipe(vault, pidfd if "slow" in delay else None).close()
        if "stopped" in delay:
            pause(vault.process)
        heir = stack.enter_context(Visitor(vault))
        heir.send(CLAIM)

        with leave_a_pipe(clock) as pipe:
            wait_until(lambda: is_closed(pipe))
        vault.process.send_signal(signal.SIGCONT)
        last.stdin.close()
        close_all(items := heir.take_list())
        assert list(items) == [1]


def test_it_takes_over_a_dead_ones_socket_but_not_a_live_ones(vault):
    result = run(*vault.command)
    assert result.returncode == 1 and "is another gpupool-vault running" in result.stderr
    vault.kill()
    with Visitor(vault.start()) as visitor:
        assert visitor.claim() == {}


def test_it_makes_its_socket_again(vault):
    vault.path.unlink()
    wait_until(lambda: "made again" in vault.log)
    assert stat.S_IMODE(vault.path.stat().st_mode) == 0o600
    with Visitor(vault) as visitor:
        assert visitor.claim() == {}


@needs_root
def test_neither_side_deals_with_another_user(folder):
    folder.chmod(0o777)
    (folder / "vault").mkdir()
    os.chown(folder / "vault", NOBODY, NOBODY)
    vault = Vault(folder / "vault", prefix=("setpriv", f"--reuid={NOBODY}"))
    vault.command[2] = shutil.copy(VAULT, folder)
    try:
        with Visitor(vault.start()) as root:
            assert root.link.recv(1) == b""
        result = run(DAEMON, "--backend=host", "--listen", f"unix:{folder}/sock", *vault.flags)
        assert result.returncode == 1 and "must run as the daemon's own user" in result.stderr
    finally:
        vault.stop()


@needs_root
def test_it_is_given_each_gpu_that_the_daemon_has_open(launch, vault):
    if run("unshare", "--mount", "true").returncode:
        pytest.skip("it needs a mount namespace")
    nodes = "mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9"
    nodes += " && touch /dev/nvidia3 /dev/nvidia4 /dev/nvidiactl"
    script = f'mount -t tmpfs none /dev && {nodes} && exec "$@" 7</dev/nvidia3 8</dev/nvidiactl'
    daemon = launch(
        "--backend=host", *vault.flags, prefix=("unshare", "--mount", "sh", "-c", script, "sh")
    )
    daemon.restart()
    names = [os.path.basename(target) for target, _ in vault.descriptors()]
    assert [name for name in names if "nvidia" in name] == ["nvidia3"]


@pytest.mark.parametrize(
    "flags, words",
    [
        ([], "--listen unix:PATH is missing"),
        (["--listen", "127.0.0.1:7411"], "is not unix:PATH"),
        (["--listen", "unix:x", "--keep", "soon"], "--keep"),
        (["--listen", "unix:x", "--log-format", "xml"], "text or json"),
        (["--lis", "unix:x"], "unknown flag"),
    ],
)
def test_wrong_usage(flags, words):
    result = run(VAULT, *flags)
    assert result.returncode == 2 and words in result.stderr


def test_it_links_no_driver_and_no_network_stack():
    libraries = check("ldd", VAULT)
    assert not [name for name in ("cuda", "grpc", "protobuf", "ssl", "http") if name in libraries]
