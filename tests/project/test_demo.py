"""gpupool demo, from the build folder and from an installed tree that was moved."""

import os
import re
import shutil
import signal
from pathlib import Path

from support.paths import CLI
from support.processes import check, run, wait_until

COMEBACK = r"kill the daemon.*is ready.*Every byte has survived"


def demo(*command, **settings):
    result = run(*command, **settings)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    assert re.search(COMEBACK, result.stdout, re.S) and "verified" in result.stdout, result.stdout
    return result.stdout


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_it_shows_a_killed_daemon_come_back_and_leaves_nothing(folder):
    output = demo(CLI, "demo", CUDA_VISIBLE_DEVICES="", GPUPOOL_TLS_CA="/missing", TMPDIR=folder)
    assert re.findall(r"^0 +8GiB +(\S+)", output, re.M)[-2:] == ["7.5GiB", "8GiB"]
    assert f"{folder}/gpupool-demo." in output and not list(folder.iterdir())


def test_a_gpu_that_is_too_small_is_named():
    result = run(CLI, "demo", "--simulate", "t4:512MiB")
    assert result.returncode == 1 and "device 0 is too small or too full" in result.stderr


def test_it_can_leave_simulated_gpus_running_even_with_few_descriptors(prefix):
    command = [prefix / "bin/gpupool", "demo", "--simulate", "h100,h100,t4", "--keep"]
    output = demo("prlimit", "--nofile=4096", *command)
    *pids, folder = re.search(r"kill (\d+) (\d+) && rm -r (\S+)", output).groups()
    try:
        assert "SIMULATED" in output
        exports = re.findall(r"^export .*", output, re.M)
        rows = check("bash", "-c", f"{exports[0]}; gpupool devices").splitlines()[1:]
        assert len(rows) == 3 and all(row.endswith("(simulated)") for row in rows)
        assert "77.6GiB" in rows[0] and str(prefix) in exports[1]
    finally:
        for pid in pids:
            os.kill(int(pid), signal.SIGTERM)
        wait_until(lambda: all(map(has_ended, pids)))
        shutil.rmtree(folder)


def test_wrong_usage_starts_nothing():
    for flag, cause in [("--simulate=h200", '"h200" is not h100'), ("--json", "not take --json")]:
        result = run(CLI, "demo", flag)
        assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr
