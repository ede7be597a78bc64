"""The chart of docs/performance.md: panels of speeds across sizes, as multiples of the wire's."""

import html
import math
from typing import NamedTuple

OURS, WIRE = "gpupool", "raw TCP"
# In pixels.
LEFT, TOP, MARGIN = 56, 74, 16
PLOT_WIDTH, PLOT_HEIGHT, COLUMN_GAP, TITLE_HEIGHT, LABELS_HEIGHT = 400, 210, 24, 26, 42
# A legend's sample of a line, the gaps beside a name, and about the width of a letter.
SAMPLE_WIDTH, NAME_GAP, ENTRY_GAP, LETTER_WIDTH = 22, 5, 18, 6.4
MOST_TICKS = 7

# For a light theme and a dark one. The series' colours are also distinct to colour-blind readers.
PAPER, INK, GRID = ("#ffffff", "#0d1117"), ("#1f2328", "#e6edf3"), ("#e4e7eb", "#2a3038")
COLOURS = [
    ("#0b62c4", "#58a6ff"),
    ("#c75400", "#ff8f4d"),
    ("#00875f", "#3ecf9f"),
    ("#b0528c", "#e79ac7"),
    ("#8a7400", "#dcc84a"),
    ("#6e7781", "#9aa4af"),
]
# Paths from a point to a shape around it.
MARKERS = [
    "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "m-3-3h6v6h-6z",
    "m0-4.5 4 7.5h-8z",
    "m0-4.5 4.5 4.5-4.5 4.5-4.5-4.5z",
    "m0 4.5 4-7.5h-8z",
    "m-1-4h2v8h-2z",
]


class Panel(NamedTuple):
    title: str
    sizes: list[str]
    # For each system, its speed at each size.
    speeds: dict[str, list[float]]


def style() -> str:
    def theme(which: int) -> str:
        series = (f".s{i}{{color:{pair[which]}}}" for i, pair in enumerate(COLOURS))
        return (
            f"svg{{color:{INK[which]}}}.paper{{fill:{PAPER[which]}}}.halo{{stroke:{PAPER[which]}}}"
            f".grid{{color:{GRID[which]}}}{''.join(series)}"
        )

    return f"<style>{theme(0)}@media (prefers-color-scheme:dark){{{theme(1)}}}</style>"


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="currentColor" {more}>{html.escape(words)}</text>'


def line(points: list[tuple[float, float]], more: str) -> str:
    path = " ".join(f"{x:.0f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="currentColor" {more}/>'


def wire(left: float, right: float, y: float) -> str:
    return line([(left, y), (right, y)], 'stroke-width="1.5" stroke-dasharray="6 4"')


def series(number: int, points: list[tuple[float, float]], marked: slice) -> list[str]:
    """Number 0 is gpupool."""
    kind = f'class="s{number % len(COLOURS)}"'
    shape = MARKERS[number % len(MARKERS)]
    return [line(points, f'{kind} stroke-width="{1.5 if number else 3}"')] + [
        f'<path {kind} d="M{x:.0f} {y:.1f}{shape}" fill="currentColor"/>' for x, y in points[marked]
    ]


def legend(systems: list[str], y: float) -> list[str]:
    parts, x = [], float(MARGIN)
    for name in [*systems, WIRE]:
        end = x + SAMPLE_WIDTH
        if name == WIRE:
            parts.append(wire(x, end, y))
        else:
            parts += series(
                systems.index(name), [(x, y), ((x + end) / 2, y), (end, y)], slice(1, 2)
            )
        parts.append(text(end + NAME_GAP, y + 4, name, "start"))
        x = end + NAME_GAP + LETTER_WIDTH * len(name) + ENTRY_GAP
    return parts


def multiple(speed: float) -> str:
    return f"{speed:.0f}x" if speed >= 9.95 else f"{speed:#.2g}x"


class Scale:
    """It is logarithmic, and has room for the wire and all the speeds of a row of panels."""

    def __init__(self, panels: list[Panel], top: float) -> None:
        speeds = [1.0, *(s for panel in panels for each in panel.speeds.values() for s in each)]
        self.low, self.high, self.top = math.log2(min(speeds)), math.log2(max(speeds)), top
        margin = max(self.high - self.low, 1) / 8
        self.low, self.high = self.low - margin / 2, self.high + margin

    def y(self, speed: float) -> float:
        return self.top + PLOT_HEIGHT * (self.high - math.log2(speed)) / (self.high - self.low)

    def ticks(self) -> dict[float, str]:
        powers = range(math.ceil(self.low), math.floor(self.high) + 1)
        step = math.ceil(len(powers) / MOST_TICKS)
        return {2.0**p: f"{2**p}x" if p >= 0 else f"1/{2**-p}x" for p in powers if p % step == 0}


def plot(panel: Panel, systems: list[str], left: float, scale: Scale) -> list[str]:
    right, bottom = left + PLOT_WIDTH, scale.top + PLOT_HEIGHT
    xs = [left + PLOT_WIDTH * (i + 0.5) / len(panel.sizes) for i in range(len(panel.sizes))]
    parts = [text(left, scale.top - 10, panel.title, "start", 'font-weight="bold"')]
    parts += [line([(left, y), (right, y)], 'class="grid"') for y in map(scale.y, scale.ticks())]
    parts += [text(x, bottom + 16, size) for x, size in zip(xs, panel.sizes, strict=True)]
    parts.append(wire(left, right, scale.y(1)))
    # gpupool comes last, and so lies on top.
    for name, speeds in reversed(panel.speeds.items()):
        points = list(zip(xs, map(scale.y, speeds), strict=True))
        parts += series(systems.index(name), points, slice(None))
    for x, speed in zip(xs, panel.speeds[OURS], strict=True):
        for kind in ('class="halo" stroke-width="4"', 'class="s0"'):
            parts.append(
                text(x, scale.y(speed) - 10, multiple(speed), more=f'{kind} font-weight="bold"')
            )
    return parts


def chart(title: str, rows: list[list[Panel]]) -> str:
    """The panels of a row share a scale. Each panel's first system is gpupool."""
    systems = list(dict.fromkeys(name for row in rows for panel in row for name in panel.speeds))
    row_height = TITLE_HEIGHT + PLOT_HEIGHT + LABELS_HEIGHT
    width = LEFT + max(map(len, rows)) * (PLOT_WIDTH + COLUMN_GAP) - COLUMN_GAP + MARGIN
    height = TOP + len(rows) * row_height
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        style(),
        # With its own paper it can be read even where the page's theme is not the system's.
        '<rect class="paper" width="100%" height="100%" rx="6"/>',
        text(MARGIN, 26, title, "start", 'font-size="15" font-weight="bold"'),
        *legend(systems, 50),
    ]
    for number, row in enumerate(rows):
        scale = Scale(row, TOP + number * row_height + TITLE_HEIGHT)
        parts += [
            text(LEFT - 8, scale.y(at) + 4, tick, "end") for at, tick in scale.ticks().items()
        ]
        for column, panel in enumerate(row):
            parts += plot(panel, systems, LEFT + column * (PLOT_WIDTH + COLUMN_GAP), scale)
    return "\n".join([*parts, "</svg>", ""])
