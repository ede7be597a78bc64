"""The backends' conformance suite, which is conformance.c."""

import pytest

from support.paths import BUILD
from support.processes import run

PROGRAM = BUILD / "tests/conformance"


@pytest.mark.parametrize("case", run(PROGRAM).stdout.split())
def test_conformance(backend, cuda_settings, case):
    result = run(PROGRAM, "host" if backend == "host" else "cuda", case, **cuda_settings)
    assert (result.returncode, result.stderr) == (0, "")
