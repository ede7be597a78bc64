"""From a benchmark's rounds to the docs' page, with made-up figures."""

import shutil
import sys
import xml.etree.ElementTree as ElementTree

from bench.harness.results import Results
from bench.harness.workers import Skipped
from support.paths import ROOT
from support.processes import check


def test_rounds_become_a_table_and_a_chart(folder):
    results = Results("made_up.py")
    results.path = folder / "made_up.json"
    with results:
        results.compare("A <call>", "µs", [20, 40, 60], "bare", [10, 20, 30], ("<=", 1.5))
        results.amount("Efficiency", "%", [98], (">=", 97))
        with results.optional("A peer"):
            raise Skipped("it is absent")
    page = folder / "performance.md"
    shutil.copy(ROOT / "docs/performance.md", page)
    for _ in range(2):
        check(sys.executable, ROOT / "tools/bench_report.py", "--results", folder, "--page", page)

    text = page.read_text()
    row = "| A <call> | 40.0 µs ±25% | bare: 20.0 µs ±25% | 2.00x | <= 1.5x | MISSED |"
    assert text.count(row) == 1 and "## Method" in text
    assert ">= 97 % | holds |" in text and "| skipped: it is absent |" in text
    assert "A <call>" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()
