"""The system packages under a real systemd, which is the first process of a container."""

import json
import shutil

import installs
import pytest
from artefacts import artefact

from support.paths import ROOT
from support.processes import check, wait_until

RELEASE_0_1_0 = "2fb3941638b57f661bb5e1525262308094009aee"
DAEMON, VAULT = "gpupoold.service", "gpupool-vault.service"
CONFIG, DEFAULTS = "/etc/gpupool/gpupoold.ini", "/etc/default/gpupool"
# On Debian, rpm knows of no glibc.
RPM_INSTALL = "rpm --upgrade --force --nodeps"

# The old package is installed once for its dependencies, since the container has no network.
DOCKERFILE = """
FROM localhost/base
COPY new.deb new.rpm old.deb /
RUN apt-get update -qq \\
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \\
        systemd needrestart rpm /old.deb \\
    && dpkg --purge gpupool && rm -r /etc/gpupool
CMD ["/lib/systemd/systemd"]
"""


def pack(build, target):
    check("cpack", "--config", build / "CPackConfig.cmake", "-B", target.with_suffix(""))
    shutil.copy(next(target.with_suffix("").glob("gpupool_*.deb")), target)


def build_release(folder):
    installs.need_packages(
        "grpc-proto", "libbsd-dev", "uthash-dev", "libinih-dev", "libsystemd-dev"
    )
    check("git", "clone", "-q", "--no-checkout", ROOT, folder)
    check("git", "-C", folder, "checkout", "-q", RELEASE_0_1_0)
    (folder / ".deps").symlink_to(ROOT / ".deps")
    parts = ("-DGPUPOOL_BUILD_TESTS=OFF", "-DGPUPOOL_BUILD_PYTHON=OFF")
    check("cmake", "-G", "Ninja", "-S", folder, "-B", folder / "build", *parts)
    check("cmake", "--build", folder / "build", timeout=1800)
    return folder / "build"


@pytest.fixture(scope="module")
def image(store, tmp_path_factory):
    context = tmp_path_factory.mktemp("context")
    for kind in ("deb", "rpm"):
        shutil.copy(artefact(f"*.{kind}"), context / f"new.{kind}")
    pack(build_release(tmp_path_factory.mktemp("release")), context / "old.deb")
    (context / "Dockerfile").write_text(DOCKERFILE)
    store("build", "--isolation=chroot", "--pull=never", "-t", "systemd", context, timeout=1800)
    return "systemd"


class Machine:
    def __init__(self, container):
        self.container = container

    def shell(self, script):
        return self.container.exec("sh", "-ec", f"exec 2>&1; {script}").strip()

    def succeeds(self, script):
        return self.shell(f"if {script}; then echo yes; else echo no; fi").endswith("yes")

    def show(self, unit, name):
        return self.shell(f"systemctl show -P {name} {unit}")

    def pid(self, unit):
        return int(self.show(unit, "MainPID"))

    def wait_for(self, unit, name, value):
        wait_until(lambda: self.show(unit, name) == value, f"{name}={value} of {unit}")

    def wait_until_safe(self):
        self.wait_for(DAEMON, "ActiveState", "active")
        # For a moment after a vault has died, the status is still about that one.
        wait_until(lambda: self.succeeds(f"ls -l /proc/{self.pid(VAULT)}/fd | grep -q memfd"))
        self.wait_for(DAEMON, "StatusText", "All state is in the vault")

    def set_flags(self, flags):
        self.shell(f"echo 'GPUPOOLD_FLAGS=\"{flags}\"' >{DEFAULTS}")

    def serve(self, package):
        install = RPM_INSTALL if package.endswith(".rpm") else "dpkg -i"
        self.shell(f"{install} {package}; echo 'host-memory = 256MiB' >>{CONFIG}")
        self.shell(f"systemctl enable --now {DAEMON}")
        self.shell("head -c 24M /dev/urandom >/data; gpupool put /data --name data")

    def has_data(self):
        return self.succeeds("gpupool get data - | cmp - /data")

    def names(self):
        return json.loads(self.shell("gpupool names --json"))["names"]


@pytest.fixture
def bare(store, image):
    # These let systemd give the units mount namespaces, and root look into their processes.
    machine = Machine(store.start("--systemd=always", "--cap-add=SYS_ADMIN,SYS_PTRACE", image))
    wait_until(lambda: machine.succeeds("systemctl -q is-active multi-user.target"), "the boot")
    yield machine
    print(machine.shell(f"journalctl --no-pager -u {DAEMON} -u {VAULT}"))
    store.clear()


@pytest.fixture
def machine(bare):
    bare.serve("/new.deb")
    bare.wait_until_safe()
    return bare


def test_the_units_are_sound_and_the_vault_is_out_of_clients_reach(machine):
    assert machine.shell(f"systemd-analyze verify {DAEMON} {VAULT}") == ""
    assert "vault" not in machine.shell("ls /run/gpupool")
    assert machine.shell("stat -c '%a %U' /run/gpupool-vault") == "700 gpupool"
    for unit in (DAEMON, VAULT):
        assert int(machine.show(unit, "LimitNOFILE")) >= 2**19


def test_either_unit_may_be_restarted_or_killed(machine):
    for command in ("restart", "kill --signal=KILL"):
        for unit, other in ((VAULT, DAEMON), (DAEMON, VAULT)):
            pid, other_pid = machine.pid(unit), machine.pid(other)
            machine.shell(f"systemctl {command} {unit}")
            wait_until(lambda unit=unit, pid=pid: machine.pid(unit) not in (0, pid))
            machine.wait_until_safe()
            assert machine.has_data() and machine.pid(other) == other_pid


def test_a_daemon_that_keeps_crashing_is_started_again_without_a_pause(machine):
    vault = machine.pid(VAULT)
    assert machine.show(DAEMON, "RestartUSec") == "0"
    # From now on, a pause in the unit would never end.
    machine.shell("printf '#!/bin/sh\\nexec tail -f /dev/null\\n' >/bin/sleep")
    for count in range(1, 11):
        machine.shell(f"systemctl kill --signal=KILL {DAEMON}")
        machine.wait_for(DAEMON, "NRestarts", str(count))
        machine.wait_until_safe()
    assert machine.has_data() and machine.pid(VAULT) == vault


@pytest.mark.parametrize(
    ("flags", "state"),
    [
        ("--no-such-flag", "failed"),
        ("--host-memory 8MiB", "failed"),
        # The container has no such address.
        ("--listen 192.0.2.1:7411 --insecure", "activating"),
    ],
    ids=["config", "state", "address"],
)
def test_a_failed_start_leaves_the_vault_as_it_is(machine, flags, state):
    vault = machine.pid(VAULT)
    machine.set_flags(flags)
    assert not machine.succeeds(f"systemctl restart {DAEMON}")
    machine.wait_for(DAEMON, "ActiveState", state)
    machine.set_flags("")
    machine.succeeds(f"systemctl start {DAEMON}")
    machine.wait_until_safe()
    assert machine.has_data() and machine.pid(VAULT) == vault


def test_a_stop_frees_the_memory(machine):
    machine.shell(f"systemctl stop {DAEMON}")
    machine.wait_for(VAULT, "ActiveState", "inactive")
    machine.shell(f"systemctl start {DAEMON}")
    machine.wait_until_safe()
    assert machine.names() == []


def test_a_drained_daemon_stays_stopped_and_leaves_nothing(machine):
    machine.shell("gpupool drain --force")
    machine.wait_for(DAEMON, "ActiveState", "inactive")
    machine.shell(f"systemctl start {DAEMON}")
    assert machine.names() == []


def test_an_upgrade_restarts_the_daemon_alone(machine):
    daemon, vault = machine.pid(DAEMON), machine.pid(VAULT)
    machine.shell("dpkg -i /new.deb; needrestart -l -r a")
    assert machine.shell(f"readlink /proc/{vault}/exe").endswith("(deleted)")
    assert machine.pid(DAEMON) not in (0, daemon) and machine.pid(VAULT) == vault
    assert machine.has_data()


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"systemctl stop {VAULT}", "not all in a vault"),
        (f"echo 'no-such-key = 1' >>{CONFIG}", "refuses its config"),
    ],
    ids=["vault", "config"],
)
def test_an_upgrade_leaves_a_daemon_that_would_not_come_back_whole(machine, script, words):
    daemon = machine.pid(DAEMON)
    machine.shell(script)
    if VAULT in script:
        wait_until(lambda: "All state" not in machine.show(DAEMON, "StatusText"))
    assert words in machine.shell("dpkg -i /new.deb")
    assert machine.pid(DAEMON) == daemon and machine.has_data()


def test_an_upgrade_from_0_1_0_keeps_the_daemon_and_the_config_and_brings_the_vault(bare):
    bare.serve("/old.deb")
    daemon, config = bare.pid(DAEMON), bare.shell(f"cat {CONFIG}")
    assert "not all in a vault" in bare.shell("dpkg -i /new.deb")
    assert (bare.pid(DAEMON), bare.shell(f"cat {CONFIG}")) == (daemon, config) and bare.has_data()
    bare.shell(f"systemctl restart {DAEMON}; gpupool put /data --name data")
    bare.wait_until_safe()
    bare.shell(f"systemctl restart {DAEMON}")
    assert bare.has_data()


def test_the_defaults_file_can_turn_the_vault_off(machine):
    machine.shell(f"systemctl stop {DAEMON}; echo GPUPOOLD_VAULT= >{DEFAULTS}")
    machine.shell(f"systemctl start {DAEMON}")
    (device,) = json.loads(machine.shell("gpupool devices --json"))["devices"]
    assert not device["has_vault"]


def test_removing_the_package_stops_both(machine):
    pids = [machine.pid(unit) for unit in (DAEMON, VAULT)]
    machine.shell("dpkg --remove gpupool")
    assert not any(machine.succeeds(f"test -e /proc/{pid}") for pid in pids)


def test_the_rpm_is_upgraded_and_removed_as_the_deb_is(bare):
    bare.shell("rm /usr/bin/deb-systemd-invoke")
    bare.serve("/new.rpm")
    bare.wait_until_safe()
    daemon, vault = bare.pid(DAEMON), bare.pid(VAULT)
    bare.shell(f"{RPM_INSTALL} /new.rpm")
    assert bare.pid(DAEMON) not in (0, daemon) and bare.pid(VAULT) == vault and bare.has_data()

    daemon = bare.pid(DAEMON)
    bare.shell(f"systemctl stop {VAULT}")
    wait_until(lambda: "All state" not in bare.show(DAEMON, "StatusText"))
    assert "not all in a vault" in bare.shell(f"{RPM_INSTALL} /new.rpm")
    assert bare.pid(DAEMON) == daemon and bare.has_data()

    bare.shell("rpm --erase gpupool")
    assert not bare.succeeds(f"test -e /proc/{daemon}") and bare.succeeds(f"test -e {CONFIG}")
