"""gpupool run under a shell's job control, and under those who signal many processes at once."""

import contextlib
import os
import pty
import re
import resource
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import CLI
from support.processes import environment, wait_until

RUN = f"{CLI} run --reserve 1MiB"
CTRL_C, CTRL_Z = "\x03", "\x1a"


class Shell:
    """An interactive bash on a terminal of its own."""

    def __init__(self, daemon):
        self.terminal, theirs = pty.openpty()
        self.unread = ""
        settings = {"PS1": "prompt> ", "TERM": "dumb", "HISTFILE": "", "LC_ALL": "C"}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noprofile", "--noediting", "-i", "-b"],
            env=environment(GPUPOOL_SERVERS=daemon.address, GPUPOOL_TTL="2s", **settings),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)
        self.expect("prompt> ")
        self.enter("stty -echo")
        self.expect("prompt> ")

    def press(self, keys):
        os.write(self.terminal, keys.encode())

    def enter(self, line):
        self.press(line + "\n")

    def expect(self, pattern):
        """Gives all the output up to the end of the match."""
        while not (found := re.search(pattern, self.unread)):
            assert select.select([self.terminal], [], [], 20)[0], (pattern, self.unread)
            self.unread += os.read(self.terminal, 4096).decode()
        text, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return text

    def close(self):
        os.close(self.terminal)
        self.process.wait()


@pytest.fixture
def shell(host):
    with contextlib.closing(Shell(host)) as started:
        yield started
    wait_until(lambda: not host.api.leases(), "the end of the jobs")


def outlast_the_ttl(api):
    """Returns once a lease with a longer TTL, which nobody renews, has expired."""
    (reservation,) = api.leases()
    clock = api.lease(seconds=3)
    wait_until(lambda: clock not in [lease.id for lease in api.leases()], "the expiry")
    assert [lease.id for lease in api.leases()] == [reservation.id]


ECHO = """sh -c 'echo ready; read word; echo "got $word"; exit 7'"""


@pytest.mark.parametrize("cause", ["Ctrl-Z", "SIGTTIN", "SIGTTOU", "SIGSTOP"])
def test_a_suspended_job_keeps_its_reservation(host, shell, cause):
    if cause == "SIGTTOU":
        shell.enter(f"stty tostop; {RUN} {ECHO} &")
    elif cause == "SIGTTIN":
        shell.enter(f"{RUN} {ECHO} &")
    else:
        shell.enter(f"{RUN} {ECHO}")
        shell.expect("ready")
        if cause == "Ctrl-Z":
            shell.press(CTRL_Z)
        else:
            os.killpg(os.tcgetpgrp(shell.terminal), signal.SIGSTOP)
    shell.expect("Stopped")
    outlast_the_ttl(host.api)
    shell.enter('fg; echo "status $?"')
    shell.enter("hello")
    assert "got hello" in shell.expect(r"status 7\b")
    assert host.api.leases() == []


def test_a_run_that_waits_for_room_can_be_suspended(host, shell):
    rival = host.api.lease(reserve_bytes=1 << 30)
    shell.enter(f"{RUN} --wait 1h {ECHO}")
    shell.expect("waiting up to")
    front = os.tcgetpgrp(shell.terminal)
    shell.press(CTRL_Z)
    shell.expect("Stopped")
    guardian = Path(f"/proc/{family_of(front)[1]}/status")
    wait_until(lambda: "(stopped)" in guardian.read_text(), "the end of its asking")
    host.api.ReleaseLease(lease_id=rival)
    shell.enter("fg")
    shell.enter("hello")
    shell.expect("got hello")


def test_ctrl_c_ends_a_loop_of_runs_after_the_release(host, shell):
    job = "sh -c 'echo ready; exec sleep 600'"
    for loop in ("{}", 'bash -c "{}"'):
        shell.enter(loop.format(f"for i in 1 2; do {RUN} {job}; echo went on; done"))
        shell.expect("ready")
        shell.press(CTRL_C)
        assert "went on" not in shell.expect("prompt> |ready")
        assert host.api.leases() == []
        shell.enter('echo "status $?"')
        shell.expect(r"status 130\s+prompt> ")


def test_a_suspended_job_ends_with_its_terminal(host):
    with contextlib.closing(Shell(host)) as shell:
        shell.enter(f"GPUPOOL_TTL=1h {RUN} {ECHO}")
        shell.expect("ready")
        shell.press(CTRL_Z)
        shell.expect("Stopped")
        shell.process.kill()
        wait_until(lambda: not host.api.leases(), "the release")


@contextlib.contextmanager
def in_own_group(daemon, *command, **options):
    with subprocess.Popen(
        [CLI, "run", "--reserve=1", "--server", daemon.address, *command],
        env=environment(GPUPOOL_TTL="1h"),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "KILL", "SEGV", "PIPE", "USR1"])
def test_run_releases_and_then_dies_of_the_jobs_signal_without_a_core(host, name):
    def allow_cores():
        _, most = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (most, most))

    job = ["sh", "-c", f"ulimit -c 0; kill -{name} $$"]
    with in_own_group(host, *job, cwd=host.folder, preexec_fn=allow_cores) as process:
        end = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert (end.si_code, end.si_status) == (os.CLD_KILLED, signal.Signals[f"SIG{name}"])
        assert host.api.leases() == []


# Signals are forwarded in order, so SIGUSR1 to run alone comes after any second SIGTERM.
COUNT_SIGNALS = """
import os, signal, sys
wanted = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
if sys.argv[1] == "leaves":
    os.setpgid(0, 0)
print(os.getpid())
while True:
    print(signal.Signals(signal.sigwait(wanted)).name)
"""


def family_of(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(member for child in children for member in family_of(int(child)))]


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")


def targets_of(sender, pid):
    family = family_of(pid)
    return {
        "alone": [pid],
        "group": [-pid],
        "cgroup": family,
        "cgroup, run last": family[::-1],
        "run and its children": family[:2],
        "pkill -f gpupool": [member for member in family if "gpupool run" in command_line(member)],
        "pkill -f job": [member for member in family if "sigwait" in command_line(member)],
    }[sender]


@pytest.mark.parametrize("group", ["stays", "leaves"])
@pytest.mark.parametrize(
    "sender",
    [
        "alone",
        "group",
        "cgroup",
        "cgroup, run last",
        "run and its children",
        "pkill -f gpupool",
        "pkill -f job",
    ],
)
def test_one_sigterm_reaches_the_job_once(host, sender, group):
    with in_own_group(host, sys.executable, "-Su", "-c", COUNT_SIGNALS, group) as process:
        job = int(process.stdout.readline())
        targets = targets_of(sender, process.pid)
        is_direct = job in targets or -os.getpgid(job) in targets
        # Held back, run passes nothing on until the job has taken the first, so two cannot merge.
        process.send_signal(signal.SIGSTOP)
        for target in targets:
            os.kill(target, signal.SIGTERM)
        if not is_direct:
            process.send_signal(signal.SIGCONT)
        assert process.stdout.readline() == "SIGTERM\n"
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: not has_pending_signal(process.pid), "run to take the signal")
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "SIGUSR1\n"
        assert len(host.api.leases()) == 1


def has_pending_signal(pid):
    return not re.search(r"ShdPnd:\s+0+$", Path(f"/proc/{pid}/status").read_text(), re.M)


def test_sigkill_to_the_group_gives_the_reservation_back_at_once(host):
    with in_own_group(host, "sh", "-c", "echo; exec sleep 600") as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGKILL)
        assert process.stdout.read() == ""
        assert host.api.leases() == []
