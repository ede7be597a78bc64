"""The wheel: the Python package, around the tree's programs and libraries."""

import shutil
import sys
from pathlib import Path

from .bundle import needed_by, set_search_path
from .project import BILL, LICENCES, MACHINE, ROOT, VERSION, run

LIMIT_BYTES = 25_000_000
# client/python/CMakeLists.txt says why one build serves 3.10 too.
TAG = f"cp310-abi3-manylinux_2_28_{MACHINE}"

BUILT = ["_abi.py", "_records.py", "_native.abi3.so"]
IN_PACKAGE = [
    "bin",
    "lib/libgpupool.so.0",
    "lib/gpupool",
    "share/gpupool/demo.sh",
    "share/gpupool/train-step.trace",
]
IN_ENVIRONMENT = ["share/man", "share/bash-completion", "share/zsh", "share/fish"]


def copy(source: Path, target: Path) -> None:
    """A wheel cannot hold links, so a library is there only under the name that is loaded."""
    if source.is_dir():
        for child in source.iterdir():
            copy(child, target / child.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def unpack_pure_part(work: Path) -> Path:
    """The modules and the metadata, as pyproject.toml describes them."""
    settings = ("-Cwheel.cmake=false", "-Cwheel.py-api=py3")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *settings, "-w", work, ROOT)
    run(sys.executable, "-m", "wheel", "unpack", "-d", work, *work.glob("*.whl"))
    return work / f"gpupool-{VERSION}"


def make_wheel(tree: Path, build: Path, work: Path, output: Path) -> None:
    top = unpack_pure_part(work)
    package, info = top / "gpupool", top / f"gpupool-{VERSION}.dist-info"
    shutil.copy(ROOT / "client/python/_gpupool_programs.py", top)
    for name in BUILT:
        copy(build / "python/gpupool" / name, package / name)
    for name in IN_PACKAGE:
        copy(tree / name, package / name)
    for name in IN_ENVIRONMENT:
        copy(tree / name, top / f"gpupool-{VERSION}.data/data" / name)
    copy(tree / LICENCES, info / "licenses/bundled")
    copy(tree / BILL, info / "sboms" / Path(BILL).name)

    native = package / "_native.abi3.so"
    assert needed_by(native) == ["libgpupool.so.0"]
    run("strip", "--strip-unneeded", native)
    set_search_path(native, package / "lib")

    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: gpupool\nRoot-Is-Purelib: false\nTag: {TAG}\n"
    )
    run(sys.executable, "-m", "wheel", "pack", "-d", output, top)
    size = (output / f"gpupool-{VERSION}-{TAG}.whl").stat().st_size
    if size >= LIMIT_BYTES:
        raise SystemExit(f"the wheel has {size} bytes, and must stay under {LIMIT_BYTES}")
