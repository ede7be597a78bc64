"""gpupool on a Debian 12 that has nothing else. Slow, and it needs root: ./run test-deploy."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from artefacts import artefact

from support.paths import ROOT
from support.processes import check

APT_INSTALL = "apt-get update -qq && apt-get install -y -qq --no-install-recommends"


class Root:
    def __init__(self, path: Path):
        self.path = path

    def shell(self, script, network=True):
        """Its mounts and processes are its own, and end with the script."""
        path = shlex.quote(str(self.path))
        settings = {"HOME": "/root", "PATH": "/usr/sbin:/usr/bin", "PIP_CERT": "/etc/outer-ca.crt"}
        settings |= {"DEBIAN_FRONTEND": "noninteractive"}
        settings |= {
            k: v for k, v in os.environ.items() if k.lower().endswith(("_proxy", "index_url"))
        }
        outer = (
            f"{'' if network else 'ip link set lo up; '}mount --bind {path} {path}; "
            f"mount -t proc proc {path}/proc; "
            f'mount --rbind /dev {path}/dev; exec chroot {path} bash -euc "$0"'
        )
        spaces = ["--mount", "--pid", "--fork", "--kill-child", *([] if network else ["--net"])]
        result = subprocess.run(
            ["unshare", *spaces, "sh", "-ec", outer, script],
            env=settings,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3000,
        )
        assert result.returncode == 0, result.stdout[-20000:]
        return result.stdout


@pytest.fixture
def root(base, tmp_path):
    check("cp", "-a", base, tmp_path / "root")
    yield Root(tmp_path / "root")
    shutil.rmtree(tmp_path / "root")


def test_the_bundle_needs_no_grpc_packages_and_no_network(root):
    check(sys.executable, ROOT / "tools/gpu_bundle.py", "--output", root.path / "opt/bundle")
    root.shell(
        f"{APT_INSTALL} python3-venv; python3 -m venv /venv; /venv/bin/pip install pytest grpcio"
    )
    assert "grpc" not in root.shell("dpkg-query -W")
    run = "PATH=/venv/bin:$PATH /opt/bundle/run --fake --report /report.md"
    root.shell(f"{run} || {{ sed '/^## Where/q' /report.md; false; }}", network=False)
    report = (root.path / "report.md").read_text()
    print(report)
    assert "**PASSED**" in report


def test_a_clone_sets_itself_up(root):
    check("git", "clone", "--bare", "--no-hardlinks", ROOT, root.path / "gpupool.git")
    root.shell(f"{APT_INSTALL} git; git clone file:///gpupool.git /src/gpupool")
    output = root.shell("cd /src/gpupool; ./run demo")
    assert "Taking cuda.h from NVIDIA's wheel" in output and "verified" in output
    assert "using the cuda backend" in root.shell("cd /src/gpupool; ./run demo --simulate t4")
    print(root.shell("cd /src/gpupool; ./run test")[-3000:])


def test_the_package_installs_and_serves_a_replay(root):
    shutil.copy(artefact("*.deb"), root.path / "gpupool.deb")
    root.shell("dpkg --install /gpupool.deb", network=False)
    # As the unit runs it, and used by a member of its group with no settings at all.
    output = root.shell(
        """
        install -d -o gpupool -g gpupool /run/gpupool
        useradd -G gpupool member; useradd stranger
        runuser -u gpupool -- $(sed -n 's/^ExecStart=//; T; s/ $GPU.*//p' \
            /usr/lib/systemd/system/gpupoold.service) --host-memory 2GiB &
        for try in $(seq 300); do gpupool health && break; sleep 0.1; done
        runuser -u member -- gpupool replay /usr/share/gpupool/train-step.trace --verify
        runuser -u stranger -- gpupool devices || echo "stranger: $?"
        """,
        network=False,
    )
    assert "verified" in output and "Permission denied" in output and "stranger: 3" in output
    root.shell("dpkg --purge gpupool; test ! -e /usr/bin/gpupoold")
