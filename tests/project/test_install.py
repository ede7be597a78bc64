"""Building on an installed gpupool, the Debian package and the bundle."""

import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from support.paths import BUILD, IS_CONDA_BUILD, ROOT
from support.processes import check, run

with_debians_libraries = pytest.mark.skipif(IS_CONDA_BUILD, reason="it packs Debian's libraries")


def test_the_installed_programs_run(prefix, host):
    trace = prefix / "share/gpupool/train-step.trace"
    assert "peak live" in check(prefix / "bin/gpupool", "replay", trace, "--server", host.address)
    assert check(prefix / "bin/gpupoold", "--version").startswith("gpupoold ")
    assert "--keep" in check(prefix / "bin/gpupool-vault", "--help")
    assert "--node-name" in check(prefix / "bin/gpupool-dra", "--help")


def test_pkg_config_finds_the_protos(installed):
    protos = Path(check("pkg-config", "--variable=protodir", "gpupool", **installed).strip())
    assert "service LeaseService" in (protos / "gpupool/v1/lease.proto").read_text()


def test_a_c_program_builds_with_pkg_config(installed, launch, tmp_path):
    source = shutil.copy(ROOT / "examples/two_servers.c", tmp_path)
    flags = check("pkg-config", "--cflags", "--libs", "gpupool", **installed).split()
    check("cc", "-std=c99", "-pedantic-errors", "-O2", source, *flags, "-o", tmp_path / "program")
    servers = launch("--backend", "host", "--host-memory", "2GiB").address
    assert "unchanged" in check(tmp_path / "program", GPUPOOL_SERVERS=servers, **installed)


def test_a_cpp_program_builds_with_find_package(prefix, host, tmp_path):
    source = shutil.copytree(ROOT / "tests/project/outside", tmp_path / "source")
    check("cmake", "-G", "Ninja", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    check("cmake", "--build", tmp_path)
    assert check(tmp_path / "outside", GPUPOOL_SERVERS=host.address) == "from C++\n"


def test_find_package_follows_a_link_such_as_lib_to_usr_lib(prefix, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "lib").symlink_to(prefix / "lib")
    source = ROOT / "tests/project/outside"
    check("cmake", "-G", "Ninja", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={root}")
    assert f"{prefix}/include" in (tmp_path / "build.ninja").read_text()


@with_debians_libraries
def test_the_package_has_its_units_and_its_dependencies(tmp_path):
    check("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("gpupool_*.deb")
    for unit in ("gpupoold", "gpupool-vault"):
        assert f"./usr/lib/systemd/system/{unit}.service" in check("dpkg-deb", "-c", package)
    depends = check("dpkg-deb", "-f", package, "Depends")
    assert "libgrpc" in depends and "cuda" not in depends


def test_the_daemon_tells_systemd_when_it_is_ready(launch, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        systemd.settimeout(60)
        daemon = launch("--backend", "host", NOTIFY_SOCKET=folder / "notify")
        assert systemd.recv(100) == b"READY=1"
        daemon.stop()
        assert systemd.recv(100) == b"STOPPING=1"


@with_debians_libraries
def test_the_bundle_runs_after_a_move(tmp_path):
    check(sys.executable, ROOT / "tools/gpu_bundle.py", "--output", tmp_path / "first")
    bundle = (tmp_path / "first").rename(tmp_path / "moved here")
    assert f"=> {bundle}" in re.search("libgrpc.*", check("ldd", bundle / "build/bin/gpupool"))[0]
    assert "--keep" in check(bundle / "build/bin/gpupool-vault", "--help")

    def report(*flags):
        command = [bundle / "run", "--fake", "--report", tmp_path / "report", *flags]
        return run(*command, PYTHON=sys.executable).returncode, (tmp_path / "report").read_text()

    status, text = report("-k", "conformance or health")
    assert status == 0 and "**PASSED**" in text and "FAKE driver" in text
    assert re.search(r"\n[1-9]\d* passed, 0 failed", text) and "Nowhere." in text
    assert "the contents are kept: yes" in text and "the handle says 1, and the mapping 1" in text

    # Each way of going wrong leaves the other tests to run.
    (bundle / "tests/gpu/test_planted_import.py").write_text("import missing\n")
    (bundle / "tests/gpu/test_planted.py").write_text(
        "import os, signal\n"
        "def test_fails(backend): assert backend == 'other'\n"
        "def test_crashes(backend): os.kill(os.getpid(), signal.SIGKILL)\n"
        "def test_hangs(backend): signal.pause()\n"
        "def test_passes(backend): assert os.environ['GPUPOOL_TEST_FAKE_MODE'] == 'awkward'\n"
    )
    status, text = report("--fake=awkward", "--no-probe", "--test-limit=4", "-k", "planted")
    assert status == 1 and "**FAILED**" in text and "\n1 passed, 4 failed" in text
    for words in "test_fails[fake] failed", "status -9", "out of time", "named 'missing'":
        assert words in text
