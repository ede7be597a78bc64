"""The image by itself, and a client in a second container. These need no conda-forge."""

import json
import os

import pytest
from containers import DRIVER, LOCKED_DOWN, SOCKET_FOLDER, unprivileged

from support.paths import MIB, ROOT
from support.processes import wait_until

# What docker/example/map.c allocates: one such block pooled, and two of them mapped.
BLOCK = 32 * MIB


def start_daemon(podman, *flags):
    volume = f"--volume=socket:{SOCKET_FOLDER}"
    return podman.start(*LOCKED_DOWN, volume, *flags, "gpupool").until_it_says("is ready")


def start_client(podman, *flags):
    shared = (f"--volume=socket:{SOCKET_FOLDER}:ro", "--user=1000:1000", "--env=GPUPOOL_TTL=3s")
    return podman.start(*LOCKED_DOWN, *shared, *flags, "gpupool-example")


def ask(daemon, command, key):
    return json.loads(daemon.exec("gpupool", command, "--json"))[key]


def test_it_serves_with_no_flags_and_no_privileges(podman):
    daemon = podman.start(*LOCKED_DOWN, "gpupool").until_it_says("is ready")
    assert daemon.privileges() == unprivileged(7411)
    assert daemon.is_healthy()
    trace = "/usr/share/gpupool/train-step.trace"
    assert "verified" in daemon.exec("gpupool", "replay", trace, "--verify")
    daemon.signal("TERM")
    assert daemon.wait() == 0


def test_it_simulates_gpus_only_when_told_to(podman):
    def names(*flags):
        daemon = podman.start(*LOCKED_DOWN, "--env=FAKE_CUDA_DEVICES=t4", "gpupool", *flags)
        return daemon.until_it_says("is ready").exec("gpupool", "devices")

    assert "T4" not in names()
    assert "T4 (simulated)" in names("--simulate=t4")


def test_the_health_check_fails_for_a_daemon_that_hangs(podman):
    daemon = start_daemon(podman)
    daemon.signal("STOP")
    assert not daemon.is_healthy()
    daemon.signal("CONT")
    wait_until(daemon.is_healthy)


def test_it_adds_little_to_its_base(podman):
    base, image = json.loads(podman("image", "inspect", "base", "gpupool"))
    print(f"the image has {image['Size'] / 1e6:.0f} MB, and its base {base['Size'] / 1e6:.0f} MB")
    assert image["Size"] - base["Size"] < 60e6


def test_keys_in_the_tree_stay_out_of_the_build(podman, tmp_path):
    tree = tmp_path / "tree"
    for name in ("docker/kubernetes/secrets/tls.key", "admin.token", "server/daemon/main.c"):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).touch()
    (tree / ".dockerignore").write_text((ROOT / ".dockerignore").read_text())
    (tree / "Dockerfile").write_text("FROM localhost/base\nCOPY . /src\n")
    podman("build", "--isolation=chroot", "--pull=never", "-t", "context", tree)
    assert (
        podman.start("context", "find", "/src", "-type", "f").output()
        == "/src/server/daemon/main.c\n"
    )


@pytest.mark.parametrize(
    ("flags", "place"), [((), "the CPU"), (DRIVER, "GPU 0")], ids=["host", "fake"]
)
def test_killing_a_client_that_maps_gives_the_memory_back(podman, flags, place):
    daemon = start_daemon(podman, *flags)
    (before,) = ask(daemon, "stats", "devices")
    client = start_client(podman, *flags, "--group-add=7411").until_it_says("verified")
    assert f"mapped for {place}" in client.log
    assert client.privileges() == unprivileged(1000)
    for space in ("pid", "net", "ipc", "mnt"):
        links = {os.readlink(f"/proc/{c.state['Pid']}/ns/{space}") for c in (daemon, client)}
        assert len(links) == 2
    held = {a["size_bytes"]: a["mapping_count"] for a in ask(daemon, "allocations", "allocations")}
    assert held == {BLOCK: 0, 2 * BLOCK: 1}

    client.signal("KILL")
    wait_until(lambda: ask(daemon, "stats", "devices")[0]["active_bytes"] == 0, "the memory")
    daemon.exec("gpupool", "trim")
    wait_until(lambda: ask(daemon, "stats", "devices")[0]["reserved_bytes"] == 0, "the trim")
    (after,) = ask(daemon, "stats", "devices")
    assert (after["leases_expired"], after["orphaned_bytes"]) == (1, 0)
    assert after["available_bytes"] == before["available_bytes"]
    assert "fake_cuda:" not in daemon.log + client.log


def test_a_client_outside_the_group_is_told_why(podman):
    start_daemon(podman)
    client = start_client(podman)
    assert client.wait() == 1 and "Permission denied" in client.log


def test_a_page_is_charged_to_whoever_touches_it_first(podman):
    daemon = start_daemon(podman)
    private_before, _ = daemon.charged()
    client = start_client(podman, "--group-add=7411").until_it_says("verified")
    # The daemon wrote the pooled block and half of the mapped one, and the client the other half.
    about_a_block = pytest.approx(BLOCK, abs=4 * MIB)
    wait_until(lambda: daemon.charged()[1] == about_a_block, "the daemon's half")
    wait_until(lambda: client.charged()[1] == about_a_block, "the client's half")
    assert daemon.charged()[0] - private_before >= BLOCK
    client.signal("KILL")
    wait_until(lambda: daemon.charged()[1] < 4 * MIB, "the pages to be freed")
