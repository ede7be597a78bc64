"""The fake driver must be strict, or passing on it would prove nothing."""

import pytest

from support.paths import BUILD
from support.processes import fake_driver, run


@pytest.mark.parametrize(
    ("question", "codes"),
    [
        ("misused_reservations", [1, 1, 1, 2, 1, 1]),
        ("misused_creates", [1, 1, 2, 101]),
        ("misused_mappings", [801, 1, 1, 1, 1, 1, 1, 1]),
        ("no_current_context", [0, 201, 201, 201, 201, 201, 201]),
        ("copy_to_unmapped_memory", [1, 0, 0]),
        ("copy_without_access", [1, 0, 0]),
        ("a_fault_and_other_devices", [0, 700, 700, 700, 700]),
    ],
)
def test_misuse_is_refused_and_reported(question, codes):
    result = run(BUILD / "tests/probe", question, **fake_driver("t4,t4"))
    assert [int(line.split()[-1]) for line in result.stdout.splitlines()] == codes
    assert "fake_cuda: violation" in result.stderr


def test_new_memory_is_garbage():
    result = run(BUILD / "tests/probe", "fresh_memory", **fake_driver("t4"))
    assert result.stdout == "reads as zero: no\n"
