"""Where the build and the data are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GPUPOOL_BUILD", ROOT / "build"))
DAEMON = BUILD / "bin/gpupoold"
VAULT = BUILD / "bin/gpupool-vault"
CLI = BUILD / "bin/gpupool"
FAKE_CUDA = BUILD / "fake_cuda"
DEMO_TRACE = ROOT / "examples/train-step.trace"

# Whether the compiler and the libraries are conda-forge's, with a gRPC that is newer than Debian's.
CACHE = BUILD / "CMakeCache.txt"
IS_CONDA_BUILD = CACHE.exists() and "/toolchain/" in CACHE.read_text()

# Other people's recordings, which are not part of the project.
TRACES = Path(os.environ.get("GPUPOOL_TRACES", ROOT.parent / "shared/traces"))

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
