#!/usr/bin/env python3
"""Renders docker/kubernetes from the Helm chart, and copies docker/grafana into the chart."""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "docker/helm/gpupool"
MANIFESTS = ("daemonset.yaml", "vault.yaml", "service.yaml", "networkpolicy.yaml")
HEADER = "# tools/manifests.py renders this from the chart. Change that, or add a patch.\n"
VALUES = (
    # Clusters before 1.34 lack the driver's API.
    "dra.enabled=false",
    # The Secret that kustomization.yaml makes.
    "configSecret=gpupool",
    "tls.secret=gpupool",
    # A flag would win over the key in the user's config.
    "daemon.managedMemory=",
    "daemon.writeCombinedMemory=",
)


def render(helm: str, name: str) -> str:
    command = [helm, "template", "gpupool", str(CHART), "--kubeconfig=/dev/null"]
    command += ["--namespace=gpupool", f"--show-only=templates/{name}", "--set", ",".join(VALUES)]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    lines = [line for line in text.splitlines() if line and not line.startswith("# Source:")]
    return HEADER + "\n".join(lines[1:]) + "\n"


def wanted_files(helm: str) -> dict[Path, str]:
    files = {ROOT / "docker/kubernetes" / name: render(helm, name) for name in MANIFESTS}
    # A chart can read only what is in its own folder.
    for path in (ROOT / "docker/grafana").iterdir():
        files[CHART / "grafana" / path.name] = path.read_text()
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--helm", default="helm", help="the program, if it is not on the PATH")
    parser.add_argument("--check", action="store_true", help="change nothing; fail if it would")
    options = parser.parse_args()
    try:
        files = wanted_files(options.helm)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"manifests.py: {error}")
    for path, text in files.items():
        if not options.check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run tools/manifests.py")


if __name__ == "__main__":
    main()
