"""The files of every release still open whole. Each folder of stored/ is one release's."""

import shutil

from support.paths import DAEMON, MIB, ROOT
from support.processes import CLI, check

STORED = ROOT / "tests/project/stored"


def test_a_config_of_0_1(folder):
    check(CLI, "init", folder / "pool", "--host", "localhost")
    config = shutil.copy(STORED / "0.1/gpupoold.ini", folder / "pool")
    report = check(DAEMON, "--config", config, "--check-config")
    for words in ("pool/first.sock", "127.0.0.1:7411 with TLS", "role admin", "quota 40GiB"):
        assert words in report


def test_a_trace_of_0_1(host):
    host.json("replay", STORED / "0.1/work.trace")
    stats = host.api.stats()
    assert (stats.num_allocs, stats.peak_active_bytes) == (3, 3.5 * MIB)
