"""From a benchmark's rounds to the docs' page, with made-up figures."""

import shutil
import sys
import xml.etree.ElementTree as ElementTree

from bench.harness.results import Results
from bench.harness.workers import Skipped
from support.paths import ROOT
from support.processes import check

PAGE = ROOT / "docs/performance.md"


def test_rounds_become_a_table_and_a_chart(folder):
    results = Results("copies.py")
    results.path = folder / "copies.json"
    with results:
        results.compare("Write <all>", "GB/s", [2, 4, 6], "bare", [1, 2, 3], ("<=", 1.5))
        results.amount("Efficiency", "%", [98], (">=", 97))
        with results.optional("A peer"):
            raise Skipped("it is absent")
    page = folder / "performance.md"
    shutil.copy(PAGE, page)
    for _ in range(2):
        check(sys.executable, ROOT / "tools/bench_report.py", "--results", folder, "--page", page)

    text = page.read_text()
    row = "| Write <all> | 4.00 GB/s ±25% | bare: 2.00 GB/s ±25% | 2.00x |\n"
    assert text.count(row) == 1 and "MISSED" not in text
    assert "| Efficiency | 98.0 % |" in text and "| A peer | skipped: it is absent |" in text
    assert text.endswith(PAGE.read_text().partition("<!-- results: store -->")[2])
    assert "Write <all>" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()


def test_the_page_has_a_place_for_each_benchmark():
    scripts = (ROOT / "tests/bench").glob("*.py")
    names = [script.stem for script in scripts if "Results(" in script.read_text()]
    text = PAGE.read_text()
    assert names and [name for name in names if f"<!-- results: {name} -->" not in text] == []
