"""What every step of a release knows."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAIN = (ROOT / ".deps/toolchain").resolve()
MACHINE = os.uname().machine
VERSION: str = re.findall(
    r'#define GPUPOOL_VERSION "(.+)"', (ROOT / "client/include/gpupool/client.h").read_text()
)[0]

# In the tree.
LICENCES = "share/doc/gpupool/licenses"
BILL = "share/doc/gpupool/gpupool.cdx.json"


def run(*words: str | Path, **settings: str | Path) -> str:
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    result = subprocess.run(words, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"{words[0]} failed:\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
    return result.stdout
