"""pip install, into a clean environment outside the checkout."""

import re
import signal
import subprocess
import sys

import pytest
from artefacts import artefact

from support.paths import ROOT
from support.processes import check, environment, run, wait_until

PROGRAM = """
import gpupool, gpupool.trace
with gpupool.connect() as client, client.device().lease() as lease:
    buffer = lease.alloc(5, mapped=True)
    memoryview(buffer)[:] = b"hello"
    print(buffer.read().decode(), gpupool.__file__)
"""


@pytest.fixture
def venv(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    check(sys.executable, "-m", "venv", folder / "clean venv")
    return folder / "clean venv"


def assert_it_works(venv, folder):
    settings = {"PATH": f"{venv}/bin:/usr/bin:/bin", "GPUPOOL_SERVERS": f"unix:{folder}/sock"}
    command = ["gpupoold", "--backend", "host", "--listen", settings["GPUPOOL_SERVERS"]]
    with subprocess.Popen(command, env=environment(**settings)) as daemon:
        try:
            wait_until(lambda: run("gpupool", "health", **settings).returncode == 0)
            assert check("python", "-c", PROGRAM, **settings).startswith(f"hello {venv}/")
            assert '"num_allocs": 1' in check("gpupool", "stats", "--json", **settings)
        finally:
            daemon.send_signal(signal.SIGTERM)
    assert daemon.returncode == 0
    assert "--keep" in check("gpupool-vault", "--help", **settings)
    assert "Every byte has survived" in check("gpupool", "demo", "--simulate=t4", **settings)
    assert "complete -F _gpupoold" in check("gpupool", "completion", "bash", **settings)
    assert (venv / "share/man/man1/gpupoold.1").exists()

    (folder / "typed.py").write_text(PROGRAM + "    reveal_type(lease.device.stats().num_oom)\n")
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", venv / "bin/python"]
    assert re.search(r'Revealed type is "(builtins\.)?int"', check(*mypy, "typed.py"))


def test_a_wheel_brings_its_programs_and_their_libraries(venv, folder):
    check(venv / "bin/python", "-m", "pip", "install", "--no-index", artefact("*.whl"))
    assert_it_works(venv, folder)
    (package,) = venv.glob("lib/*/site-packages/gpupool")
    for program in [package / "bin/gpupool", package / "bin/gpupoold", package / "_native.abi3.so"]:
        assert f"=> {venv}" in re.search("libgpupool-grpc.*", check("ldd", program))[0]


def git_url():
    return f"git+file://{ROOT}@{check('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"


def test_a_git_url_without_the_build_tools_says_what_to_install(venv, folder):
    result = run(venv / "bin/python", "-m", "pip", "install", git_url(), PKG_CONFIG_LIBDIR=folder)
    assert result.returncode != 0
    for words in ("cannot be compiled without", "apt install gcc", "libgrpc-dev", "./run wheel"):
        assert words in result.stderr


def test_a_git_url_builds_without_the_checkouts_downloads(venv, folder):
    check(venv / "bin/python", "-m", "pip", "install", git_url(), timeout=1800)
    assert_it_works(venv, folder)
