"""The short, seeded form of each script of tests/soak."""

import sys

import grpc
import pytest

from support.paths import BUILD, ROOT
from support.processes import Daemon, check


def soak(name, *flags):
    script = ROOT / f"tests/soak/{name}.py"
    settings = {"PYTHONPATH": ROOT / "tests", "GPUPOOL_BUILD": BUILD}
    return check(sys.executable, script, "--seed=1", *flags, timeout=600, **settings)


def test_clients_survive_kills_pauses_restarts_and_partitions():
    report = soak("processes", "--seconds=2", "--clients=8", "--ttl=2")
    faults = "client kills", "long client pauses", "daemon pauses", "daemon restarts"
    for fault in (*faults, "relay resets", "relay stalls"):
        assert fault in report
    if "partitions are skipped" in report:
        pytest.skip(report.splitlines()[0])
    assert "long partitions" in report


def test_clients_never_notice_that_daemons_and_vaults_are_killed():
    report = soak("restarts", "--kills=8", "--clients=6")
    assert "vault kills" in report and "no error" in report


def test_leases_last_beside_copies_and_end_with_their_clients():
    assert "none expired" in soak("leases", "--seconds=2", "--leases=200", "--ttl=2", "--untimed")


def test_failed_driver_calls_and_allocations_end_cleanly():
    assert "sweeps: 16 of" in soak("sweeps", "--sample=2", "--jobs=2")


def test_memory_and_descriptors_stay_within_the_bound():
    assert "streams" in soak("bounds", "--scale=0.005", "--untimed")


def test_the_daemon_serves_again_after_a_long_lack_of_host_memory(folder):
    settings = {"SOAK_TRACE": folder / "trace", "SOAK_FAIL_MALLOC": "300+"}
    daemon = Daemon(folder, ["--backend=host"], settings)
    daemon.command[0] = str(BUILD / "tests/swept_daemon")
    try:
        call, codes = daemon.start().api.stub("GetMemoryStats"), []
        while grpc.StatusCode.DEADLINE_EXCEEDED not in codes and len(codes) < 200:
            codes.append(call.future({}, timeout=0.5).code())
        assert codes[-1] != grpc.StatusCode.OK
        (folder / "trace.over").touch()
        assert call({}, timeout=60, wait_for_ready=True).stats.uuid
        daemon.stop()
    finally:
        daemon.kill()
