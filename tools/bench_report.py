"""Puts the last results of ./run bench into docs/performance.md, and redraws its chart.

Each benchmark has its place in the page, from <!-- results: NAME --> to <!-- end of results -->.
A benchmark that has no new results keeps its table.
"""

import argparse
import html
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
END = "<!-- end of results -->"
# The chart has the rates of these benchmarks' copies.
CHARTED = ["copies", "store", "listeners"]
# In pixels.
LABELS_WIDTH, BARS_WIDTH, MARGIN, ROW_HEIGHT, TOP = 360, 300, 90, 44, 40
OUR_COLOUR, BASELINE_COLOUR = "#2b7bba", "#b0b0b0"

Json = dict[str, Any]


class Comparison(NamedTuple):
    measure: str
    rate: float
    baseline: str
    baseline_rate: float


def place_of(name: str, page: str) -> slice:
    begin = f"<!-- results: {name} -->\n"
    if begin not in page:
        raise SystemExit(f"the page has no place for {name}: add {begin.strip()} and {END}")
    start = page.index(begin) + len(begin)
    return slice(start, page.index(END, start))


def table(name: str, run: Json) -> str:
    has_baselines = any("baseline" in row["text"] for row in run["rows"])
    lines = [["Measure", "gpupool", "Baseline", "Ratio"], ["---"] * 4]
    for row in run["rows"]:
        shown = row["text"]
        # A measure that was skipped has only the reason.
        ours = shown.get("gpupool") or shown["verdict"]
        lines.append([row["measure"], ours, shown.get("baseline", ""), shown.get("ratio", "")])
    if not has_baselines:
        lines = [line[:2] for line in lines]
    rows = ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines]
    source = f"`./run bench {name}`, on {run['date']}: {run['machine']}."
    return "\n".join([*rows, "", source, ""])


def comparisons(page: str) -> list[Comparison]:
    pattern = r"^\| (Write[^|]*) \| ([\d.]+) GB/s[^|]*\| ([^|]*): ([\d.]+) GB/s"
    return [
        Comparison(measure, float(rate), baseline, float(baseline_rate))
        for name in CHARTED
        for measure, rate, baseline, baseline_rate in re.findall(
            pattern, page[place_of(name, page)], re.M
        )
    ]


def text(x: float, y: int, anchor: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{html.escape(words)}</text>'


def bar(label: str, rate: float, full_rate: float, y: int, colour: str) -> list[str]:
    length = math.ceil(BARS_WIDTH * rate / full_rate)
    return [
        text(LABELS_WIDTH - 8, y + 12, "end", label),
        f'<rect x="{LABELS_WIDTH}" y="{y}" width="{length}" height="15" fill="{colour}"/>',
        text(LABELS_WIDTH + length + 6, y + 12, "start", f"{rate:#.3g} GB/s"),
    ]


def chart(rows: list[Comparison]) -> str:
    width, height = LABELS_WIDTH + BARS_WIDTH + MARGIN, TOP + ROW_HEIGHT * len(rows)
    full_rate = max((max(row.rate, row.baseline_rate) for row in rows), default=1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(width / 2, 20, "middle", "Writes over loopback: gpupool (blue), its baseline (grey)"),
    ]
    for number, row in enumerate(rows):
        y = TOP + number * ROW_HEIGHT
        parts += bar(row.measure, row.rate, full_rate, y, OUR_COLOUR)
        parts += bar(row.baseline, row.baseline_rate, full_rate, y + 16, BASELINE_COLOUR)
    return "\n".join([*parts, "</svg>", ""])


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
    picture.write_text(chart(comparisons(page)))
    print(f"Wrote {options.page} and {picture}")


if __name__ == "__main__":
    main()
