#!/usr/bin/env python3
"""Builds the fuzz targets with libFuzzer and runs each for a while.

It needs Debian's clang-14 and libclang-rt-14-dev, and llvm-14 for names in stack traces.
What a run finds is kept in build/fuzz/runs/TARGET, and the next run goes on from there.
"""

import argparse
import re
import resource
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build/fuzz"
TARGETS = sorted(folder.name for folder in (HERE / "corpus").iterdir())
ROW = "{:<12}{:>12}{:>8}{:>11}{:>13}  {}"


def build() -> None:
    for step in (["--preset", "fuzz"], ["--build", "--preset", "fuzz"]):
        result = subprocess.run(["cmake", *step], cwd=ROOT, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"the build failed:\n{result.stdout}{result.stderr}")


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def last(pattern: str, log: str) -> int:
    return int(["0", *re.findall(pattern, log)][-1])


def fuzz(target: str, seconds: int) -> bool:
    folder = BUILD / "runs" / target
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    program = BUILD / f"tests/fuzz_{target}"
    flags = {
        "max_total_time": seconds,
        "max_len": 4096,
        "len_control": 0 if target in ("direct", "requests", "ring", "vault") else 20,
        "timeout": 120,
        "print_final_stats": 1,
        "print_coverage": 1,
        "artifact_prefix": f"{folder}/",
    }
    words = [f"-{name}={value}" for name, value in flags.items()]
    before = children_cpu_seconds()
    with (folder / "log").open("w") as output:
        status = subprocess.call(
            [program, *words, folder / "corpus", HERE / "corpus" / target], stderr=output
        )
    log = (folder / "log").read_text(errors="replace")
    executions = last(r"number_of_executed_units: (\d+)", log)
    functions = len(re.findall(r"^COVERED_FUNC", log, re.M))
    cpu = f"{children_cpu_seconds() - before:.0f}"
    verdict = f"FAILED: see {folder}/log" if status else "ok"
    edges = last(r" cov: (\d+)", log)
    print(ROW.format(target, f"{executions:,}", edges, functions, cpu, verdict), flush=True)
    for saved in re.findall(r"Test unit written to (.+)", log):
        print(f"  to repeat it: {program} {saved}", flush=True)
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    for target in arguments.targets:
        if target not in TARGETS:
            parser.error(f"there is no target {target}; there are {', '.join(TARGETS)}")
    build()
    print(ROW.format("TARGET", "EXECUTIONS", "EDGES", "FUNCTIONS", "CPU SECONDS", "").rstrip())
    results = [fuzz(target, arguments.seconds) for target in arguments.targets or TARGETS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
