"""gpupoold --simulate, and the driver that is installed for it."""

import re
import shutil
import sys

import pytest

from support.paths import BUILD, DAEMON, FAKE_CUDA, GIB
from support.processes import check, run
from support.vault import Vault, await_whole

MAP = """
import gpupool
with gpupool.connect() as client, client.device().lease() as lease:
    lease.alloc(5, mapped=True)
"""


def client_settings(daemon, own_path=""):
    export = re.search(r"a client needs: (export .*)", daemon.log)[1]
    lines = check("bash", "-c", f"{export}; env", LD_LIBRARY_PATH=own_path).splitlines()
    return dict(line.split("=", 1) for line in lines if line.startswith(("LD_LIB", "FAKE_CUDA")))


def devices_of(daemon):
    return [(device["name"], device["uuid"]) for device in daemon.json("devices")["devices"]]


def test_the_gpus_say_that_they_are_simulated_whatever_the_environment(launch, folder):
    (folder / "ini").write_text("[server]\nsimulate = H100\nsimulate = t4:4GiB\n")
    other_driver = {"LD_LIBRARY_PATH": FAKE_CUDA, "FAKE_CUDA_LABEL": "real"}
    daemon = launch("--config", folder / "ini", CUDA_VISIBLE_DEVICES="", **other_driver)
    names = [name for name, _ in devices_of(daemon)]
    assert names == ["NVIDIA H100 80GB HBM3 (simulated)", "Tesla T4 (simulated)"]
    assert "warning: the GPUs are SIMULATED" in daemon.log
    assert client_settings(daemon, "/own")["LD_LIBRARY_PATH"].endswith("/simulated:/own")
    assert "SIMULATED" in check(*daemon.command, "--check-config")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--simulate=h100,h200"], '"h200" is not h100, a100, t4, gtx1650 or mig'),
        (["--simulate=,"], "it needs GPUs"),
        (["--simulate=t4:1"], "is not from 64MiB"),
        (["--simulate=" + "t4," * 17], "more than 16"),
        (["--simulate=t4", "--backend=host"], "does not go with"),
    ],
)
def test_a_wrong_list_is_refused(flags, cause):
    result = run(DAEMON, "--check-config", *flags)
    assert result.returncode == 2 and cause in result.stderr


def test_a_client_maps_with_the_settings_that_the_log_gives(launch):
    daemon = launch("--simulate=t4", "--node-name=it's a/node")
    settings = {"PYTHONPATH": BUILD / "python", "GPUPOOL_SERVERS": daemon.address}
    assert "is simulated" in run(sys.executable, "-c", MAP, **settings).stderr
    assert "It is simulated" in daemon.cli("doctor").stdout
    settings |= client_settings(daemon)
    job = daemon.cli("run", "--reserve=1GiB", "--", sys.executable, "-c", MAP, **settings)
    assert job.returncode == 0 and "fake_cuda" not in job.stderr, job.stderr


@pytest.mark.parametrize("loses_file", [False, True])
def test_a_vault_keeps_their_bytes_and_their_uuids(launch, folder, loses_file):
    vault = Vault(folder / "vault").start()
    try:
        daemon = launch("--simulate=t4:2GiB", "--headroom=0", *vault.flags)
        assert daemon.cli("put", "-", "--name=n", stdin_text="kept").returncode == 0
        before = devices_of(daemon)
        await_whole(daemon)
        if loses_file:
            (state,) = vault.folder.glob("*.gpus-*")
            state.unlink()
        daemon.restart()
        assert devices_of(daemon) == before and daemon.cli("get", "n", "-").stdout == "kept"
        assert daemon.api.stats().device_total_bytes == 2 * GIB
    finally:
        vault.process.terminate()
        vault.process.wait()


def test_two_daemons_have_different_gpus(launch):
    assert devices_of(launch("--simulate=t4")) != devices_of(launch("--simulate=t4"))


def test_it_stops_at_a_file_or_a_driver_that_is_not_its_own(folder):
    flags = ["--simulate=t4", f"--listen=unix:{folder}/sock", "--node-name=n"]
    result = run(DAEMON, *flags, LD_PRELOAD=FAKE_CUDA / "libcuda.so.1")
    assert result.returncode == 1 and "another libcuda.so.1" in result.stderr

    result = run(shutil.copy(DAEMON, folder), *flags)
    assert result.returncode == 1 and "the installation lacks" in result.stderr

    (folder / "other").write_text("untouched")
    (folder / "sock.gpus-n").unlink()
    (folder / "sock.gpus-n").symlink_to(folder / "other")
    result = run(DAEMON, *flags)
    assert result.returncode == 1 and "not a plain file" in result.stderr
    assert (folder / "other").read_text() == "untouched"
