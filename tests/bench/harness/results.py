"""Interleaved rounds, and the rows that they make: printed, and saved in build/bench."""

import contextlib
import json
import operator
import os
import platform
import random
import re
import statistics
import time
from pathlib import Path

from bench.harness.workers import Skipped
from support.paths import BUILD, ROOT
from support.processes import run

RELATIONS = {"<=": operator.le, ">=": operator.ge}


def interleave(measures, rounds):
    """Each measure's figure in each round, after a round that warms up and does not count.

    The order changes from round to round, so that no measure always follows the same other one.
    """
    rounds = max(int(os.environ.get("GPUPOOL_BENCH_ROUNDS", rounds)), 1)
    figures = {name: [] for name in measures}
    order = random.Random(1)
    for _ in range(1 + rounds):
        for name in order.sample(list(measures), len(measures)):
            figures[name].append(measures[name]())
    return {name: values[1:] for name, values in figures.items()}


def median_us(worker, verb, count):
    return lambda: statistics.median(worker.ask(verb, count)) / 1000


def gb_per_second(worker, verb, size):
    return lambda: size / worker.ask(verb)[0]


def summary(values):
    low, middle, high = (
        statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    )
    return {"median": middle, "quartiles": [low, high], "rounds": values}


def ratio_of(values, baseline_values):
    """From each round's own ratio, which cancels the machine's drift."""
    return summary([a / b for a, b in zip(values, baseline_values, strict=True)])


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def shown(figures, unit):
    """The median, and half of the range between the quartiles."""
    low, high = figures["quartiles"]
    spread = f" ±{(high - low) / 2 / figures['median']:.0%}" if high > low else ""
    return f"{number(figures['median'])}{unit}{spread}"


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    core = run("pkg-config", "--modversion", "grpc").stdout.strip()
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory / 2**30:.0f} GiB, Linux {platform.release().split('-')[0]}, gRPC core {core}"
    )


class Results:
    """One script's rows. A target is a pair such as ("<=", 1.15)."""

    def __init__(self, script):
        self.path = BUILD / "bench" / f"{Path(script).stem}.json"
        self.rows = []
        self.facts = {
            "machine": machine(),
            "date": time.strftime("%Y-%m-%d"),
            "commit": run("git", "-C", ROOT, "describe", "--always", "--dirty").stdout.strip(),
            "load_before": os.getloadavg()[0],
        }

    def __enter__(self):
        print(f"{self.path.stem}: {self.facts['machine']}, load {self.facts['load_before']:.1f}")
        self.path.unlink(missing_ok=True)
        return self

    def __exit__(self, failure, *_):
        if not failure:
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_text(json.dumps(self.facts | {"rows": self.rows}, indent=1) + "\n")

    def compare(self, measure, unit, values, baseline, baseline_values, target=None, peers=None):
        """`peers` has other systems' values by name, each to be set against the same baseline."""
        ours, theirs = summary(values), summary(baseline_values)
        ratio = ratio_of(values, baseline_values)
        text = {
            "gpupool": shown(ours, f" {unit}"),
            "baseline": f"{baseline}: {shown(theirs, f' {unit}')}",
            "ratio": shown(ratio, "x"),
        }
        row = {"unit": unit, "gpupool": ours, "baseline": theirs, "ratio": ratio}
        for name, figures in (peers or {}).items():
            peer = summary(figures) | {"ratio": ratio_of(figures, baseline_values)}
            row.setdefault("peers", {})[name] = peer | {"text": shown(peer["ratio"], "x")}
        self.add(measure, row, text, ratio["median"], target, "x")

    def amount(self, measure, unit, values, target=None):
        ours = summary(values)
        row, text = {"unit": unit, "gpupool": ours}, {"gpupool": shown(ours, f" {unit}")}
        self.add(measure, row, text, ours["median"], target, f" {unit}")

    def add(self, measure, row, text, judged, target, suffix):
        if target:
            relation, limit = target
            holds = RELATIONS[relation](judged, limit)
            row["target"] = {"relation": relation, "limit": limit, "value": judged, "holds": holds}
            text |= {
                "target": f"{relation} {limit}{suffix}",
                "verdict": "holds" if holds else "MISSED",
            }
        self.rows.append({"measure": measure, **row, "text": text})
        print(f"  {measure}\n      " + " | ".join(text.values()), flush=True)
        if peers := row.get("peers"):
            print("      " + " | ".join(f"{name}: {peer['text']}" for name, peer in peers.items()))

    @contextlib.contextmanager
    def optional(self, measure):
        try:
            yield
        except Skipped as reason:
            self.add(measure, {}, {"verdict": f"skipped: {reason}"}, None, None, "")
