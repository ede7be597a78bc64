"""Proves the CUDA backend on this machine's first GPU, and writes one report.

It runs the conformance and integration suites, the traces and the tests of Python and PyTorch,
then asks the driver the probe's questions and lists where the fake driver answers differently. It
needs the GPU to itself.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.journal import Journal
from support.paths import BUILD, GIB, ROOT
from support.processes import Daemon, environment, fake_driver, run

PROBE = BUILD / "tests/probe"
# The tests leave this much of the run's time to the probe.
PROBE_SECONDS = 100
FAKE_GPU = "h100:8GiB"

# Contexts are slow to make, so these files run side by side, the longest first. They take a few
# GiB at most, and none looks at how much of the GPU is free. Any other file has the GPU to itself.
SOCIABLE_FILES = [
    "tests/gpu/test_torch.py",
    "tests/integration/test_library.py",
    "tests/gpu/test_python.py",
    "tests/gpu/test_mapping.py",
    "tests/gpu/test_staging.py",
    "tests/integration/test_direct_copies.py",
    "tests/integration/test_leases.py",
    "tests/integration/test_transfers.py",
    "tests/integration/test_eviction.py",
    "tests/integration/test_tenants.py",
    "tests/integration/test_field_faults.py",
    "tests/integration/test_cli_names.py",
    "tests/integration/test_map_socket.py",
]
MOST_LANES, LANE_BYTES = 3, 6 * GIB


def describe_gpus(settings):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        daemon = Daemon(Path(folder), ["--backend", "cuda"], settings)
        try:
            return daemon.start().json("devices")["devices"]
        except AssertionError:
            sys.exit(f"The daemon does not start here:\n{daemon.log}With no GPU, try --fake.")
        finally:
            daemon.stop()


def supervise(command, settings, is_overdue):
    """Its status, or None if it was cut off, and its output. What it started ends with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env=settings,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while (status := process.poll()) is None and not is_overdue():
                time.sleep(0.02)
        finally:
            # An interrupt makes pytest stop its daemons, and say where it was.
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return status, output.read()


@dataclasses.dataclass
class Suites:
    """Runs the tests, each file with a journal of its own."""

    folder: Path
    settings: dict
    arguments: list
    deadline: float
    patience: float

    def run_pytest(self, journal, *arguments):
        """Whatever is under way when pytest crashes or hangs has failed."""

        def is_overdue():
            is_silent = time.time() - journal.path.stat().st_mtime > self.patience
            return (is_silent and journal.under_way()) or time.monotonic() > self.deadline

        flags = ["-q", "--tb=short", "-p", "no:cacheprovider", "--backend-tests-only"]
        command = [sys.executable, "-m", "pytest", *flags, f"--journal={journal.path}", *arguments]
        status, output = supervise([*command, *self.arguments], self.settings, is_overdue)
        ending = "ran out of time" if status is None else f"ended with status {status}"
        account = f"pytest {ending}:\n{output[-4000:]}"
        for test in journal.under_way():
            journal.write(test, "failed", account)
            journal.write(test, "finished")
        return account

    def run_file(self, file, tests):
        """A failure may leave CUDA broken in pytest's process, so a new one carries on."""
        journal = Journal(self.folder / file.replace("/", "-"))
        for test in tests:
            journal.write(test, "collected")
        while (waiting := journal.waiting()) and time.monotonic() < self.deadline:
            print(f"{file}: {len(waiting)} to go\n", end="", flush=True)
            account = self.run_pytest(journal, "-x", file)
            if journal.waiting() == waiting and time.monotonic() < self.deadline:
                for event in "started", "failed", "finished":
                    journal.write(waiting[0], event, account)
        return journal

    def run(self, lane_count):
        """The journals' entries, and the tests that there was no time for."""
        listing = Journal(self.folder / "listing")
        flags = ["--collect-only", "--continue-on-collection-errors"]
        account = self.run_pytest(listing, *flags, "tests/gpu", "tests/integration")
        if not listing.waiting():
            listing.write("collecting the tests", "failed", account)
        files = collections.defaultdict(list)
        for test in listing.waiting():
            files[file_of(test)].append(test)

        sociable = [file for file in SOCIABLE_FILES if file in files]
        with concurrent.futures.ThreadPoolExecutor(lane_count) as lanes:
            try:
                journals = list(lanes.map(self.run_file, sociable, map(files.pop, sociable)))
            except KeyboardInterrupt:
                self.deadline = 0
                raise
        journals += itertools.starmap(self.run_file, files.items())
        entries = [entry for journal in (listing, *journals) for entry in journal.read()]
        return entries, [test for journal in journals for test in journal.waiting()]


def file_of(test):
    return test.partition("::")[0]


def describe_tests(entries, not_run):
    """Whether all passed, and the report's lines."""
    outcomes = {test: "passed" for test, event, _ in entries if event == "finished"}
    outcomes |= {test: "skipped" for test, event, _ in entries if event == "skipped"}
    outcomes |= {test: "failed" for test, event, _ in entries if event == "failed"}
    counts = collections.Counter(outcomes.values())
    lines = [", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")) + "."]
    if not_run:
        files = ", ".join(dict.fromkeys(map(file_of, not_run)))
        lines += ["", f"There was no time for {len(not_run)} more, in {files}. See --time-limit."]
    for test, event, text in entries:
        if event == "skipped":
            lines += ["", f"Skipped `{test}`: {text}"]
        if event == "failed":
            lines += ["", f"### {test} failed", "", "```", text, "```"]
    return not counts["failed"] and not not_run, [*lines, ""]


def ask(question, settings, deadline):
    """Whether the probe finished, and its answer."""
    status, output = supervise(
        [PROBE, question], environment(**settings), lambda: time.monotonic() > deadline
    )
    answer = [line for line in output.splitlines() if not line.startswith("fake_cuda:")]
    if status is None:
        return False, [*answer, "out of time"]
    # Misuse may crash a real driver, which is an answer too.
    return status <= 0, answer + [f"the probe ended with status {status}"] * (status != 0)


def run_probe(settings, plain_fake, deadline):
    """Whether every question could be asked, and the report's lines."""
    all_asked, answers, differences = True, [], []
    for kind, question in map(str.split, run(PROBE).stdout.splitlines()):
        # One that hangs leaves time for the others.
        limit = min(deadline, time.monotonic() + PROBE_SECONDS / 4)
        was_asked, answer = ask(question, settings, limit)
        all_asked &= was_asked
        answers += [f"- {question.replace('_', ' ')}", *(f"  - {line}" for line in answer)]
        if kind == "behaviour" and was_asked:
            pairs = itertools.zip_longest(
                answer, ask(question, plain_fake, deadline)[1], fillvalue=""
            )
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


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument(
        "--fake",
        nargs="?",
        const="plain",
        metavar="MODES",
        help="use the fake driver, not a GPU; with modes such as awkward,slow-contexts",
    )
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    for name, default, subject in ("time-limit", 470, "the run"), ("test-limit", 90, "one test"):
        text = f"for {subject} (default: {default})"
        parser.add_argument(f"--{name}", type=float, default=default, metavar="SECONDS", help=text)
    parser.add_argument("--no-probe", action="store_true", help="run only the tests")
    return parser.parse_known_args()


def main():
    options, pytest_arguments = parse_arguments()
    options.report.write_text("The run did not finish.\n")
    started = time.monotonic()
    deadline = started + options.time_limit

    def fake(gpu_count, modes, state):
        devices = ",".join([FAKE_GPU] * min(gpu_count, 2))
        return fake_driver(devices, FAKE_CUDA_STATE=state) | {"FAKE_CUDA_MODE": modes}

    with tempfile.TemporaryDirectory() as folder:
        settings = fake(2, options.fake, f"{folder}/tested") if options.fake else {}
        gpus = describe_gpus(settings)
        backend = {
            "GPUPOOL_TEST_BACKENDS": "fake" if options.fake else "gpu",
            "GPUPOOL_TEST_FAKE_MODE": options.fake or "",
            "GPUPOOL_TEST_FAKE_STATE": f"{folder}/shared",
        }
        tests_end = deadline - (0 if options.no_probe else PROBE_SECONDS)
        suites = Suites(
            Path(folder), os.environ | backend, pytest_arguments, tests_end, options.test_limit
        )
        room = MOST_LANES if options.fake else gpus[0]["device_free_bytes"] // LANE_BYTES
        tests_passed, tests = describe_tests(*suites.run(min(max(room, 1), MOST_LANES)))
        options.report.write_text("\n".join(["The probe did not finish.", "", *tests]))
        plain_fake = fake(len(gpus), "plain", f"{folder}/plain")
        probe_ran, probe = (
            (True, []) if options.no_probe else run_probe(settings, plain_fake, deadline)
        )

    verdict = "PASSED" if tests_passed and probe_ran else "FAILED"
    gpu = gpus[0]
    lines = [
        f"# gpupool {gpu['server_version']} on "
        + (f"the FAKE driver ({options.fake}), not on hardware" if options.fake else gpu["name"]),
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
