"""Proves the CUDA backend on this machine's first GPU, and writes one report.

It runs the conformance and integration suites, the traces and the tests of Python and PyTorch,
then asks the driver the probe's questions and lists where the fake driver answers differently. It
needs the GPU to itself.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ElementTree
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.paths import BUILD, ROOT
from support.processes import Daemon, fake_driver, run

# With the start-up, these keep the whole run under eight minutes.
TEST_SECONDS, PROBE_SECONDS = 380, 80


def describe_gpus(settings):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        daemon = Daemon(Path(folder), ["--backend", "cuda"], settings)
        try:
            return daemon.start().json("devices")["devices"]
        except AssertionError:
            sys.exit(f"The daemon does not start here:\n{daemon.log}With no GPU, try --fake.")
        finally:
            daemon.stop()


def run_tests(backend, pytest_arguments):
    """Whether all passed, and the report's lines."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        # An interrupt makes pytest stop its daemons and write what it has.
        limit = ["timeout", "--foreground", "--signal=INT", "--kill-after=10", str(TEST_SECONDS)]
        flags = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={results}"]
        # PyTorch goes last: its context stays in pytest's process, and takes the GPU's memory.
        torch = ROOT / "tests/gpu/test_torch.py"
        others = sorted(set(ROOT.glob("tests/gpu/test_*.py")) - {torch})
        suites = ["--backend-tests-only", *others, "tests/integration", torch]
        status = subprocess.run(
            [*limit, sys.executable, "-m", "pytest", *flags, *suites, *pytest_arguments],
            cwd=ROOT,
            env=os.environ | {"GPUPOOL_TEST_BACKENDS": backend},
        ).returncode
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []

    lines, counts = [], {"passed": 0, "failed": 0, "skipped": 0}
    for case in (case for case in cases if case.get("name")):
        faults = [part for part in case if part.tag in ("failure", "error")]
        skip = case.find("skipped")
        counts["failed" if faults else "passed" if skip is None else "skipped"] += 1
        if skip is not None:
            lines += [f"Skipped `{case.get('name')}`: {skip.get('message')}", ""]
        for fault in faults:
            lines += [f"### {case.get('name')} failed", "", "```", fault.text, "```", ""]
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    if status not in (0, 1):
        summary += f". The run did not finish (status {status}; 124 means out of time)"
    return status == 0, [summary + ".", "", *lines]


def ask(question, settings, deadline):
    """Whether the probe finished, and its answer."""
    try:
        seconds = max(deadline - time.monotonic(), 0.01)
        result = run(BUILD / "tests/probe", question, timeout=seconds, **settings)
    except subprocess.TimeoutExpired:
        return False, ["out of time"]
    ending = [f"the probe ended with status {result.returncode}"] * (result.returncode != 0)
    # Misuse may crash a real driver, which is an answer too.
    return result.returncode <= 0, result.stdout.splitlines() + ending


def run_probe(settings, gpu_count):
    """Whether every question could be asked, and the report's lines."""
    deadline = time.monotonic() + PROBE_SECONDS
    fake = fake_driver(",".join(["h100"] * min(gpu_count, 2)))
    all_asked, answers, differences = True, [], []
    for kind, question in map(str.split, run(BUILD / "tests/probe").stdout.splitlines()):
        was_asked, answer = ask(question, settings, deadline)
        all_asked &= was_asked
        answers += [f"- {question.replace('_', ' ')}", *(f"  - {line}" for line in answer)]
        if kind == "behaviour":
            pairs = itertools.zip_longest(answer, ask(question, fake, deadline)[1], fillvalue="")
            differences += [f"| {question} | {a} | {b} |" for a, b in pairs if a != b]
    table = ["| Question | This driver | The fake |", "|---|---|---|", *differences]
    return all_asked, [
        "## Where the fake driver differs",
        "",
        *(table if differences else ["Nowhere."]),
        "",
        "## The probe's answers",
        "",
        "A bare number is a CUDA result: 0 is success.",
        "",
        *answers,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--fake", action="store_true", help="use the fake driver, not a GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options, pytest_arguments = parser.parse_known_args()
    options.report.write_text("The run did not finish.\n")
    started = time.monotonic()

    settings = fake_driver("h100,h100") if options.fake else {}
    gpus = describe_gpus(settings)
    tests_passed, tests = run_tests("fake" if options.fake else "gpu", pytest_arguments)
    probe_ran, probe = run_probe(settings, len(gpus))

    verdict = "PASSED" if tests_passed and probe_ran else "FAILED"
    gpu = gpus[0]
    lines = [
        f"# gpupool {gpu['server_version']} on "
        + ("the FAKE driver, not on hardware" if options.fake else gpu["name"]),
        "",
        f"**{verdict}** in {time.monotonic() - started:.0f} s, on {time.strftime('%Y-%m-%d')}.",
        "",
        f"{gpu['name']}, {gpu['total_memory_bytes'] >> 20} MiB ({gpu['device_free_bytes'] >> 20} "
        f"free), driver {gpu['driver_version']}, CUDA {gpu['backend_runtime_version']}. "
        f"{gpu['unavailable_reason']}",
        "",
        "## Tests",
        "",
        *tests,
        *probe,
    ]
    options.report.write_text("\n".join(lines) + "\n")
    print(f"{verdict}. The report is {options.report}")
    return verdict != "PASSED"


if __name__ == "__main__":
    sys.exit(main())
