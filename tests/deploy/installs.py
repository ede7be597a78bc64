"""Fetches the programs that these tests need. Packages that have services are only unpacked."""

import shutil
import tempfile
from pathlib import Path

import pytest

from support.paths import ROOT
from support.processes import check

DEPS = ROOT / ".deps"


def need_packages(*names):
    script = 'cd "$0"; source tools/setup.sh; need_packages "$@"'
    check("bash", "-euc", script, ROOT, *names, timeout=1800)


def from_debian(package, program):
    path = DEPS / package / "usr/bin" / program
    if not path.exists():
        check("apt-get", "update", "-qq")
        DEPS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=DEPS) as folder:
            check("env", "-C", folder, "apt-get", "download", "-qq", package, timeout=1800)
            check("dpkg-deb", "-x", *Path(folder).glob("*.deb"), f"{folder}/tree")
            Path(folder, "tree").rename(DEPS / package)
    return path


def from_conda_forge(package, program):
    folder = DEPS / package.replace("=", "-")
    path = folder / "bin" / program
    if not path.exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"{program} comes from conda-forge, and micromamba is not installed")
        create = ("micromamba", "create", "-q", "-y", "-p", folder)
        check(*create, "-c", "conda-forge", package, timeout=1800)
    return path


def python_with_pypis_torch():
    """It has grpcio too. Each environment has gigabytes, so one that is there serves."""
    if (DEPS / "engines/stamp").exists():
        return DEPS / "engines/bin/python"
    check("bash", "-euc", 'cd "$0"; source tools/setup.sh; need_cuda_torch', ROOT, timeout=3000)
    return DEPS / "cuda-torch/bin/python"


def podman():
    # What Debian's podman depends on.
    need_packages(
        *("runc", "conmon", "golang-github-containers-common"),
        *("libdevmapper1.02.1", "libgpgme11", "libseccomp2", "libsubid4"),
    )
    return from_debian("podman", "podman")
