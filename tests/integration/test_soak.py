"""The short, seeded form of each script of tests/soak."""

import sys

import pytest

from support.paths import BUILD, ROOT
from support.processes import check


def soak(name, *flags):
    script = ROOT / f"tests/soak/{name}.py"
    settings = {"PYTHONPATH": ROOT / "tests", "GPUPOOL_BUILD": BUILD}
    return check(sys.executable, script, "--seed=1", *flags, timeout=600, **settings)


def test_clients_survive_kills_pauses_restarts_and_partitions():
    report = soak("processes", "--seconds=2", "--clients=8", "--ttl=2")
    for fault in ("client kills", "long client pauses", "daemon pauses", "daemon restarts"):
        assert fault in report
    if "partitions are skipped" in report:
        pytest.skip(report.splitlines()[0])
    assert "long partitions" in report


def test_leases_last_beside_copies_and_end_with_their_clients():
    assert "none expired" in soak("leases", "--seconds=2", "--leases=200", "--ttl=2", "--untimed")


def test_failed_driver_calls_and_allocations_end_cleanly():
    assert "sweeps: 16 of" in soak("sweeps", "--sample=2", "--jobs=2")


def test_memory_and_descriptors_stay_within_the_bound():
    assert "streams" in soak("bounds", "--scale=0.005")
