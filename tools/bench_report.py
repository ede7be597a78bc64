"""Puts the last results of ./run bench into docs/performance.md, and redraws its chart.

Each benchmark has its place in the page, from <!-- results: NAME --> to <!-- end of results -->.
A benchmark that has no new results keeps its table.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from bench_chart import OURS, WIRE, Panel, chart

ROOT = Path(__file__).resolve().parents[1]
END = "<!-- end of results -->"
# The chart has a row of panels for each of these benchmarks.
CHARTED = {"sizes": "over TCP", "one_host": "on one host"}
CALL = "A call"
# A table's first columns. Each peer has one more, with its own ratio to the baseline.
COLUMNS = ["Measure", OURS, "Baseline", "Ratio"]

Json = dict[str, Any]


def place_of(name: str, page: str) -> slice:
    begin = f"<!-- results: {name} -->\n"
    if begin not in page:
        raise SystemExit(f"the page has no place for {name}: add {begin.strip()} and {END}")
    start = page.index(begin) + len(begin)
    return slice(start, page.index(END, start))


def table(name: str, run: Json) -> str:
    peers = list(dict.fromkeys(peer for row in run["rows"] for peer in row.get("peers", {})))
    lines = [COLUMNS + peers, ["---"] * len(COLUMNS + peers)]
    for row in run["rows"]:
        shown = row["text"]
        # A measure that was skipped has only the reason.
        ours = shown.get("gpupool") or shown["verdict"]
        theirs = [row.get("peers", {}).get(peer, {}).get("text", "") for peer in peers]
        lines.append(
            [row["measure"], ours, shown.get("baseline", ""), shown.get("ratio", ""), *theirs]
        )
    if not any("baseline" in row["text"] for row in run["rows"]):
        lines = [line[:2] for line in lines]
    rows = ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines]
    source = f"`./run bench {name}`, on {run['date']}: {run['machine']}."
    return "\n".join([*rows, "", source, ""])


def speeds_in(name: str, page: str) -> dict[str, dict[str, float]]:
    """For each measure of a table, each system's speed as a multiple of the baseline's.

    They come from the page, so that the chart agrees with tables that have no new results."""
    lines = page[place_of(name, page)].splitlines()
    heading, _, *rows = (line[2:-2].split(" | ") for line in lines if line.startswith("|"))
    systems = [OURS, *heading[len(COLUMNS) :]]
    speeds = {}
    for measure, ours, baseline, *cells in rows:
        if baseline:
            ratios = [float(cell.partition("x")[0].replace(",", "")) for cell in cells]
            multiples = ratios if "/s" in ours else [1 / ratio for ratio in ratios]
            speeds[measure] = dict(zip(systems, multiples, strict=True))
    return speeds


def panels(name: str, page: str) -> list[Panel]:
    """One for writes and one for reads. Each starts with the call."""
    speeds, row = speeds_in(name, page), []
    for way in ("Write", "Read"):
        measures = [CALL, *(measure for measure in speeds if measure.startswith(way))]
        sizes = [measure.removeprefix(f"{way} ") for measure in measures]
        lines = {system: [speeds[each][system] for each in measures] for system in speeds[CALL]}
        row.append(Panel(f"{way}s {CHARTED[name]}", sizes, lines))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    build = Path(os.environ.get("GPUPOOL_BUILD", ROOT / "build"))
    parser.add_argument("--results", type=Path, default=build / "bench")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    options = parser.parse_args()
    results = sorted(options.results.glob("*.json"))
    if not results:
        raise SystemExit(f"there are no results in {options.results}: run ./run bench first")

    page = options.page.read_text()
    for path in results:
        place = place_of(path.stem, page)
        page = (
            page[: place.start]
            + table(path.stem, json.loads(path.read_text()))
            + page[place.stop :]
        )
    options.page.write_text(page)
    picture = options.page.with_suffix(".svg")
    title = f"Speed as a multiple of {WIRE}'s, one operation at a time. Higher is faster."
    picture.write_text(chart(title, [panels(name, page) for name in CHARTED]))
    print(f"Wrote {options.page} and {picture}")


if __name__ == "__main__":
    main()
