"""From a benchmark's rounds to the docs' page, with made-up figures."""

import shutil
import sys
import xml.etree.ElementTree as ElementTree

from bench.harness.results import Results
from bench.harness.workers import Skipped
from support.paths import ROOT
from support.processes import check

PAGE = ROOT / "docs/performance.md"


def report(folder):
    """The page and its chart, after the folder's results have been put in, twice."""
    page = folder / "performance.md"
    shutil.copy(PAGE, page)
    for _ in range(2):
        check(sys.executable, ROOT / "tools/bench_report.py", "--results", folder, "--page", page)
    return page.read_text(), page.with_suffix(".svg").read_text()


def results_in(folder, name):
    results = Results(f"{name}.py")
    results.path = folder / f"{name}.json"
    return results


def test_rounds_become_a_table(folder):
    with results_in(folder, "copies") as results:
        results.compare("Write <all>", "GB/s", [2, 4, 6], "bare", [1, 2, 3], ("<=", 1.5))
        results.amount("Efficiency", "%", [98], (">=", 97))
        with results.optional("A peer"):
            raise Skipped("it is absent")
    text, chart = report(folder)

    row = "| Write <all> | 4.00 GB/s ±25% | bare: 2.00 GB/s ±25% | 2.00x |\n"
    assert text.count(row) == 1 and "MISSED" not in text
    assert "| Efficiency | 98.0 % |" in text and "| A peer | skipped: it is absent |" in text
    assert text.endswith(PAGE.read_text().partition("<!-- results: store -->")[2])
    # So the committed chart is also that of the committed tables.
    assert chart == PAGE.with_suffix(".svg").read_text()


def test_the_chart_shows_times_and_rates_as_speeds(folder):
    for name in ("sizes", "one_host"):
        with results_in(folder, name) as results:
            with results.optional("Absent"):
                raise Skipped("it is absent")
            results.compare("A call", "µs", [2], "raw TCP", [10], peers={"<Peer>": [20]})
            for way, rate in {"Write": 3, "Read": 7}.items():
                results.compare(
                    f"{way} 1 MiB", "GB/s", [rate], "raw TCP", [1], peers={"<Peer>": [6]}
                )
    text, chart = report(folder)

    assert "| Measure | gpupool | Baseline | Ratio | <Peer> |\n" in text
    assert "| A call | 2.00 µs | raw TCP: 10.0 µs | 0.200x | 2.00x |\n" in text
    picture = ElementTree.fromstring(chart)
    assert {"<Peer>", "raw TCP", "A call", "1 MiB"} <= set(picture.itertext())
    labels = picture.findall("{*}text[@class='s0']")
    assert [label.text for label in labels] == ["5.0x", "3.0x", "5.0x", "7.0x"] * 2
    # Higher is faster: the peer's writes are slower for a call, and faster for 1 MiB.
    ours, theirs = (
        [float(point.split(",")[1]) for point in lines[1].get("points").split()]
        for lines in (picture.findall(f"{{*}}polyline[@class='s{n}']") for n in range(2))
    )
    assert ours[0] < theirs[0] and ours[1] > theirs[1]


def test_the_page_has_a_place_for_each_benchmark():
    scripts = (ROOT / "tests/bench").glob("*.py")
    names = [script.stem for script in scripts if "Results(" in script.read_text()]
    text = PAGE.read_text()
    assert names and [name for name in names if f"<!-- results: {name} -->" not in text] == []
