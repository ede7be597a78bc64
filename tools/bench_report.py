"""Puts the last results of ./run bench into docs/performance.md, as a table and a chart."""

import argparse
import html
import json
import math
import os
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BEGIN, END = "<!-- results -->", "<!-- end of results -->"
ORDER = ["calls", "copies", "store", "overlap", "footprint", "load", "renewals", "pool"]
COLUMNS = {
    "gpupool": "gpupool",
    "baseline": "Baseline",
    "ratio": "Ratio",
    "target": "Target",
    "verdict": "Result",
}

# The chart, in pixels. Its axis runs from 1/4 to 4 times the target.
LABELS_WIDTH, DOUBLING_WIDTH, DOUBLINGS, ROW_HEIGHT, TOP = 360, 75, 2, 18, 48

Json = dict[str, Any]


def load(folder: Path) -> list[Json]:
    paths = sorted(folder.glob("*.json"), key=lambda p: ([*ORDER, p.stem].index(p.stem), p.stem))
    if not paths:
        raise SystemExit(f"there are no results in {folder}: run ./run bench first")
    return [json.loads(path.read_text()) for path in paths]


def table(rows: list[Json]) -> list[str]:
    cells = [["Measure", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
    cells += [[row["measure"], *(row["text"].get(key, "") for key in COLUMNS)] for row in rows]
    return ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in cells]


def margin(target: Json) -> float:
    """How many times better than the target: below 1 is a miss."""
    share = max(float(target["value"]), 1e-9) / float(target["limit"])
    return share if target["relation"] == ">=" else 1 / share


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{html.escape(words)}</text>'


def bar(row: Json, middle: int, y: int) -> list[str]:
    length = DOUBLING_WIDTH * max(-DOUBLINGS, min(DOUBLINGS, math.log2(margin(row["target"]))))
    colour = "#2b7bba" if row["target"]["holds"] else "#d95f02"
    figure = row["text"].get("ratio", row["text"]["gpupool"]).partition(" ±")[0]
    return [
        text(LABELS_WIDTH - 10, y + 12, "end", row["measure"]),
        f'<rect x="{middle + min(length, 0):.0f}" y="{y + 2}" width="{max(abs(length), 1):.0f}" '
        f'height="{ROW_HEIGHT - 5}" fill="{colour}"/>',
        text(middle + max(length, 0) + 6, y + 12, "start", f"{figure} ({row['text']['target']})"),
    ]


def chart(rows: list[Json]) -> str:
    middle = LABELS_WIDTH + DOUBLINGS * DOUBLING_WIDTH
    width, height = middle + DOUBLINGS * DOUBLING_WIDTH + 170, TOP + ROW_HEIGHT * len(rows) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(middle, 16, "middle", "Each measure against its target"),
    ]
    for step in range(-DOUBLINGS, DOUBLINGS + 1):
        x = middle + step * DOUBLING_WIDTH
        label = f"{2 ** abs(step)}x {'better' if step > 0 else 'worse'}" if step else "target"
        parts += [
            text(x, TOP - 10, "middle", label),
            f'<path d="M{x} {TOP - 4}V{height - 6}" stroke="{"#e4e4e4" if step else "#333"}"/>',
        ]
    for number, row in enumerate(rows):
        parts += bar(row, middle, TOP + number * ROW_HEIGHT)
    return "\n".join([*parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    build = Path(os.environ.get("GPUPOOL_BUILD", ROOT / "build"))
    parser.add_argument("--results", type=Path, default=build / "bench")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    options = parser.parse_args()
    runs = load(options.results)
    rows = [row for run in runs for row in run["rows"]]
    page = options.page.read_text()
    if BEGIN not in page or END not in page:
        raise SystemExit(f"{options.page} lacks the lines {BEGIN} and {END}")

    picture = options.page.with_suffix(".svg")
    picture.write_text(chart([row for row in rows if "target" in row]))
    sources = sorted({f"Measured on {run['date']}, on {run['machine']}." for run in runs})
    image = f"![Each measure against its target]({picture.name})"
    lines = [BEGIN, *sources, "", image, "", *table(rows), END]
    options.page.write_text(page.partition(BEGIN)[0] + "\n".join(lines) + page.partition(END)[2])
    print(f"Wrote {options.page} and {picture}")


if __name__ == "__main__":
    main()
