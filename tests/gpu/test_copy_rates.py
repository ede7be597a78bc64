"""The hardware report's comparison of copies must work; on the fake its figures mean nothing."""

import re

from support.paths import BUILD
from support.processes import fake_driver, run


def test_the_probe_puts_gpupool_beside_a_pinned_copy():
    result = run(BUILD / "tests/probe", "gpupool_beside_a_pinned_copy", **fake_driver("t4"))
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    rates = re.findall(
        r"^(\w+) 64MiB: gpupool.* ([\d.]+) GB/s.* ([\d.]+) GB/s", result.stdout, re.M
    )
    assert [way for way, *_ in rates] == ["write", "read"]
    assert all(float(rate) > 0 for _, *both in rates for rate in both)
