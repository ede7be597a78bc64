"""Each file of ./run release, installed outside the checkout."""

import contextlib
import json
import re
import shutil
import subprocess
import tarfile
import zipfile

import installs
import pytest
from artefacts import RELEASE, TOOLCHAIN, artefact, on_old_glibc
from containers import LOCKED_DOWN
from release import helm_without_a_cluster

from support.paths import ROOT
from support.processes import check, environment, run, wait_until

PROGRAMS = ["gpupool", "gpupool-dra", "gpupool-vault", "gpupoold"]
DOC = "share/doc/gpupool"

JOB = """
import gpupool, gpupool.trace
with gpupool.connect() as client, client.device().lease() as lease:
    buffer = lease.alloc(5)
    buffer.write(bytearray(b"hello"))
    print(buffer.read().decode(), client.device().transport())
"""
MAPPED_JOB = """
import gpupool
with gpupool.connect() as client, client.device().lease() as lease:
    buffer = lease.alloc(5, mapped=True)
    memoryview(buffer)[:] = b"hello"
    print(buffer.read().decode())
"""
# All three libraries work, and two of them through a gRPC of their own.
JOB_WITH_OTHERS = """
import os, ssl
ca = open(os.environ["GPUPOOL_TLS_CA"], "rb").read()
ssl.create_default_context(cadata=ca.decode())
trust = grpc.ssl_channel_credentials(ca)
with grpc.secure_channel(os.environ["GPUPOOL_SERVERS"], trust) as channel:
    with gpupool.connect() as client, client.device().lease() as lease:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60) == b"\\x08\\x01"
        buffer = lease.alloc(16)
        buffer.write(torch.arange(4.0).numpy())
        print(torch.frombuffer(bytearray(buffer.read()), dtype=torch.float32).sum().item())
"""


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tarball")
    check("tar", "-C", folder, "-xf", artefact("*.tar.gz"))
    return next(folder.iterdir()).rename(folder / "anywhere")


@contextlib.contextmanager
def serving(programs, folder, *flags, inside=()):
    """A daemon with TLS and tenants. It gives the settings of a client."""
    pool, log = folder / "pool", folder / "log"
    check(*inside, programs / "gpupool", "init", pool, "--host", "localhost")
    listeners = ("--listen", "127.0.0.1:0", "--listen", f"unix:{folder}/sock")
    command = [programs / "gpupoold", "--config", pool / "gpupoold.ini", *listeners, *flags]
    with log.open("w") as file:
        daemon = subprocess.Popen([*inside, *command], env=environment(), stderr=file)
    try:
        wait_until(lambda: "is ready" in log.read_text() or daemon.poll() is not None)
        assert daemon.poll() is None, log.read_text()
        port = re.search(r"127\.0\.0\.1:(\d+)", log.read_text())[1]
        yield {
            "GPUPOOL_SERVERS": f"localhost:{port}",
            "GPUPOOL_TLS_CA": pool / "ca.crt",
            "GPUPOOL_TOKEN_FILE": pool / "admin.token",
        }
    finally:
        daemon.terminate()
        status = daemon.wait(60)
    assert status == 0, log.read_text()


HOST = ("--backend", "host", "--host-memory", "2GiB")


def quietly(*command, **settings):
    result = run(*command, **settings)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


def test_every_file_has_a_checksum():
    lines = check("env", "-C", RELEASE, "sha256sum", "--check", "SHA256SUMS").splitlines()
    assert len(lines) == len(list(RELEASE.iterdir())) - 1


@pytest.mark.parametrize("flags", [HOST, ("--simulate", "t4")], ids=["host", "simulated"])
def test_the_tarball_needs_nothing_but_glibc_2_28(tree, folder, tmp_path, flags):
    inside = on_old_glibc(tmp_path / "root", tree, folder)
    assert "version 2.28" in check(*inside, "/lib64/libc.so.6")
    assert "--node-name" in check(*inside, tree / "bin/gpupool-dra", "--help")
    assert "--keep" in check(*inside, tree / "bin/gpupool-vault", "--help")
    replay = (tree / "bin/gpupool", "replay", tree / "share/gpupool/train-step.trace", "--verify")
    with serving(tree / "bin", folder, *flags, inside=inside) as settings:
        for transport in ("auto", "grpc"):
            assert "verified" in quietly(*inside, *replay, GPUPOOL_TRANSPORT=transport, **settings)


def test_the_tarball_runs_the_demo(tree):
    assert "Every byte has survived" in check(tree / "bin/gpupool", "demo", "--simulate=t4")


def test_a_program_may_have_its_own_grpc_openssl_and_libstdcxx(tree, folder, tmp_path):
    search = {"PKG_CONFIG_PATH": tree / "lib/pkgconfig"}
    flags = check("pkg-config", "--cflags", "--libs", "gpupool", **search).split()
    own = ("-Wl,--no-as-needed", "-lgrpc", "-lgpr", "-lssl", "-lcrypto", "-lstdc++")
    source, program = ROOT / "examples/two_servers.c", tmp_path / "program"
    check("cc", source, *own, *flags, f"-Wl,-rpath,{tree}/lib", "-o", program)
    loaded = check("ldd", program)
    for name in ("grpc", "ssl", "stdc++"):
        assert f"\tlib{name}.so" in loaded and f"\tlibgpupool-{name}.so" in loaded
    with serving(tree / "bin", folder, *HOST) as settings:
        assert "unchanged" in quietly(program, GPUPOOL_TRANSPORT="grpc", **settings)


def test_cmake_finds_the_tarball(tree, folder, tmp_path):
    source = shutil.copytree(ROOT / "tests/project/outside", tmp_path / "source")
    check("cmake", "-G", "Ninja", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={tree}")
    check("cmake", "--build", tmp_path)
    with serving(tree / "bin", folder, *HOST) as settings:
        assert quietly(tmp_path / "outside", **settings) == "from C++\n"


def test_bundled_libraries_keep_to_themselves(tree):
    libraries = list(tree.glob("lib/gpupool/*.so*"))
    assert libraries and all(path.name.startswith("libgpupool-") for path in libraries)
    listing = check("nm", "--dynamic", "--defined-only", "--without-symbol-versions", *libraries)
    names = set(re.findall(r"^[0-9a-f]+ [^A] (\S+)$", listing, re.M))
    public = {name for name in names if not name.endswith(".gpupool")}
    assert public <= {"_init", "_fini", "_end", "_edata", "__bss_start"}
    for path in filter(lambda path: path.is_file(), tree.rglob("*")):
        content = path.read_bytes()
        assert bytes(TOOLCHAIN) not in content and bytes(ROOT) + b"/" not in content, path


def test_each_bundled_package_is_in_the_bill_and_has_its_licence(tree):
    bill = json.loads((tree / DOC / "gpupool.cdx.json").read_text())
    names = {each["name"] for each in bill["components"]}
    assert {"libgrpc", "openssl", "libstdcxx", "libcurl", "xxhash"} <= names
    licences = tree / DOC / "licenses"
    assert names == {path.name for path in licences.iterdir() if path.is_dir()}
    assert "Version 3" in (licences / "libstdcxx/GPL-3.0").read_text()
    with zipfile.ZipFile(artefact("*.whl")) as wheel:
        listing = "\n".join(wheel.namelist())
    assert names == set(re.findall(r"dist-info/licenses/bundled/([^/\n]+)/", listing))
    assert "dist-info/sboms/gpupool.cdx.json" in listing


def test_the_system_packages_have_the_tarballs_files_and_ask_only_for_glibc(tree, tmp_path):
    installs.need_packages("rpm")
    deb, rpm = artefact("*.deb"), artefact("*.rpm")
    assert check("dpkg-deb", "-f", deb, "Depends") == "libc6 (>= 2.28), passwd\n"
    needs = {line for line in check("rpm", "-qpR", rpm).splitlines() if "rpmlib(" not in line}
    assert needs == {"/bin/sh", "glibc >= 2.28", "shadow-utils"}
    check("dpkg-deb", "-x", deb, tmp_path / "deb")
    check("rpm", "--install", "--nodeps", "--noscripts", "--root", tmp_path / "rpm", rpm)
    for usr in (tmp_path / "deb/usr", tmp_path / "rpm/usr"):
        check("diff", "-r", "--exclude=pkgconfig", "--exclude=sysimage", tree, usr)
        folder = ("pkg-config", "--variable=protodir", "gpupool")
        assert (
            check(*folder, PKG_CONFIG_PATH=usr / "share/pkgconfig") == "/usr/share/gpupool/proto\n"
        )


@pytest.mark.parametrize("package", ["python=3.10", "python"], ids=["oldest", "newest"])
def test_the_wheel_serves_each_python_on_glibc_2_28(package, folder, tmp_path):
    python = installs.from_conda_forge(package, "python").resolve()
    print(check(python, "--version"))
    venv = folder / "venv"
    check(python, "-m", "venv", venv)
    check(venv / "bin/pip", "install", "--no-index", artefact("*-manylinux_2_28_*.whl"))
    inside = on_old_glibc(tmp_path / "root", python.parents[1], folder)
    for program in PROGRAMS:
        assert program in check(*inside, venv / "bin" / program, "--help")
    job = (*inside, venv / "bin/python", "-I", "-c")
    with serving(venv / "bin", folder, *HOST, inside=inside) as settings:
        assert quietly(*job, JOB, **settings).startswith("hello")
        assert quietly(*job, JOB, GPUPOOL_TRANSPORT="grpc", **settings).startswith("hello grpc")
        settings["GPUPOOL_SERVERS"] = f"unix:{folder}/sock"
        assert quietly(*job, MAPPED_JOB, **settings) == "hello\n"


@pytest.mark.parametrize("order", ["gpupool, grpc, torch", "torch, grpc, gpupool"])
def test_the_wheel_works_beside_pypis_grpcio_and_torch(order, folder):
    python, site = installs.python_with_pypis_torch(), folder / "site"
    check(python, "-m", "pip", "install", "--no-index", "--target", site, artefact("*.whl"))
    with serving(site / "gpupool/bin", folder, *HOST) as settings:
        settings |= {"PYTHONPATH": site, "GPUPOOL_TRANSPORT": "grpc"}
        assert check(python, "-c", f"import {order}\n{JOB_WITH_OTHERS}", **settings) == "6.0\n"


def test_the_image_is_the_one_that_the_chart_names(store):
    chart = artefact("gpupool-*.tgz")
    with tarfile.open(chart) as archive:
        assert "gpupool/LICENSE" in archive.getnames()
    manifests = helm_without_a_cluster("template", "gpupool", chart).stdout
    (name,) = set(re.findall(r'image: "?([^"\s]+)', manifests))
    store("load", "--input", artefact("*.oci.tar"))
    try:
        daemon = store.start(*LOCKED_DOWN, f"docker.io/library/{name}").until_it_says("is ready")
        trace = "/usr/share/gpupool/train-step.trace"
        assert "verified" in daemon.exec("gpupool", "replay", trace, "--verify")
        assert "bookworm-security" in daemon.exec("cat", "/etc/apt/sources.list.d/updates.list")
        assert "libgrpc" in daemon.exec("ls", f"/usr/{DOC}/licenses")
    finally:
        store.clear()
    bill = json.loads(artefact("*.oci.cdx.json").read_text())
    assert {"libc6", "libgrpc"} <= {each["name"] for each in bill["components"]}
