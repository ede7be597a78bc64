"""tools/plant_faults.py runs too long for CI, so this checks that it still fits the sources."""

import runpy

import pytest

from support.paths import ROOT

FAULTS = runpy.run_path(str(ROOT / "tools/plant_faults.py"))["FAULTS"]
each_fault = pytest.mark.parametrize("fault", FAULTS, ids=[fault.name for fault in FAULTS])


@each_fault
def test_the_text_to_replace_is_in_its_file_once(fault):
    assert (ROOT / fault.path).read_text().count(fault.right) == 1


@each_fault
def test_the_test_that_must_catch_it_exists(fault):
    if "::" in fault.test:
        path, function = fault.test.split("::")
        assert f"def {function}(" in (ROOT / path).read_text()
    else:
        sources = [ROOT / "tests" / folder / f"{fault.test}.c" for folder in ("unit", "fuzz")]
        assert fault.test == "sim" or any(source.exists() for source in sources)
