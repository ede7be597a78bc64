"""Makes a folder that runs the GPU tests on a machine with no gRPC libraries and no network."""

import argparse
import os
import re
import shutil
import subprocess
from pathlib import Path

import google.protobuf

ROOT = Path(__file__).resolve().parents[1]
LIMIT_BYTES = 50 << 20

# Every machine that can run PyTorch has these, and its driver must get that machine's own.
SYSTEM_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s))\.so")

SOURCES = [
    "LICENSE",
    "pyproject.toml",
    "examples/*.trace",
    "tests/conftest.py",
    "tests/support/*.py",
    "tests/integration/*.py",
    "tests/gpu/*.py",
]
PROGRAMS = [
    "bin/*",
    "lib/libgpupool.so.0",
    "fake_cuda/*.so.1",
    "fake_cuda/libfake_machine.so",
    "examples/hold",
    "examples/two_servers",
    "tests/scenarios",
    "tests/conformance",
    "tests/probe",
    "python/gpupool/_native.abi3.so",
]

LAUNCHER = """#!/bin/sh
# Runs the GPU tests and writes one report. See --help.
here=$(dirname "$(readlink -f "$0")")
export PYTHONPATH="$here/python${PYTHONPATH:+:$PYTHONPATH}" PYTHONDONTWRITEBYTECODE=1
export GPUPOOL_BUILD="$here/build" GPUPOOL_TRACES="$here/traces"
exec "${PYTHON:-python3}" "$here/tests/gpu/run.py" "$@"
"""


def copy_matches(patterns: list[str], source: Path, target: Path) -> list[Path]:
    copies = []
    for pattern in patterns:
        if not (matches := sorted(source.glob(pattern))):
            raise SystemExit(f"{source / pattern} is missing")
        for path in matches:
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copies.append(Path(shutil.copy(path, copy)))
    return copies


def libraries_of(program: Path, build: Path) -> dict[str, Path]:
    text = subprocess.run(["ldd", program], check=True, capture_output=True, text=True).stdout
    found = {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", text)}
    return {
        name: path
        for name, path in found.items()
        if not SYSTEM_LIBRARIES.match(name) and not path.resolve().is_relative_to(build)
    }


def copy_programs(build: Path, target: Path) -> None:
    programs = copy_matches(PROGRAMS, build, target)
    needed: dict[str, Path] = {}
    for program in programs:
        needed |= libraries_of(build / program.relative_to(target), build)
    for name, path in needed.items():
        shutil.copy(path, target / "lib" / name)
    for program in programs:
        subprocess.run(["strip", "--strip-debug", program], check=True)
        # The old kind of path, which also finds what the libraries themselves need.
        rpath = ["--force-rpath", "--set-rpath", "$ORIGIN:$ORIGIN/../lib:$ORIGIN/../../lib"]
        subprocess.run(["patchelf", *rpath, str(program)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-bundle")
    options = parser.parse_args()
    build, bundle = options.build.resolve(), options.output
    if (bundle / "tests/gpu/run.py").exists() and (bundle / "python").exists():
        shutil.rmtree(bundle)
    bundle.mkdir(parents=True)

    copy_matches(SOURCES, ROOT, bundle)
    # grpcio does not bring protobuf. This much of it is pure Python, so any Python will do.
    protobuf = Path(google.protobuf.__file__).parent
    copy_matches(["**/*.py"], protobuf, bundle / "python/google/protobuf")
    copy_matches(["generated/gpupool.binpb", "python/gpupool/**/*.py"], build, bundle / "build")
    copy_programs(build, bundle / "build")
    traces = Path(os.environ.get("GPUPOOL_TRACES", ROOT.parent / "shared/traces"))
    if traces.is_dir():
        copy_matches(["**/*.*"], traces, bundle / "traces")
    (bundle / "run").write_text(LAUNCHER)
    (bundle / "run").chmod(0o755)

    size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
    if size >= LIMIT_BYTES:
        raise SystemExit(
            f"the bundle has {size >> 20} MiB, and must stay under {LIMIT_BYTES >> 20}"
        )
    print(f"{bundle}: {size >> 20} MiB. Copy it to a machine with a GPU, and there run its ./run")


if __name__ == "__main__":
    main()
