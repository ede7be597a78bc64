"""Packs a build that the conda-forge toolchain made. ./run release, wheel and package call this."""

import argparse
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import image
from .bundle import bundle_libraries
from .notices import add_notices
from .packages import make_chart, make_package, make_tarball
from .project import BILL, VERSION, run
from .wheels import make_wheel

KINDS = ["wheel", "tarball", "deb", "rpm", "chart", "image"]


def say(text: str) -> None:
    print(f"==> {text}", file=sys.stderr)


def make_tree(build: Path, tree: Path) -> None:
    run("cmake", "--install", build, "--prefix", tree)
    add_notices(tree, bundle_libraries(tree))


def write_checksums(folder: Path) -> None:
    lines = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(folder.iterdir())
    ]
    (folder / "SHA256SUMS").write_text("".join(lines))


def make(kinds: list[str], build: Path, work: Path, output: Path) -> None:
    tree = work / "tree"
    say("Bundling the libraries")
    make_tree(build, tree)
    makers: dict[str, Callable[[Path], None]] = {
        "wheel": lambda folder: make_wheel(tree, build, folder, output),
        "tarball": lambda _: make_tarball(tree, output),
        "deb": lambda folder: make_package("deb", tree, folder, output),
        "rpm": lambda folder: make_package("rpm", tree, folder, output),
        "chart": lambda folder: make_chart(folder, output),
        "image": lambda folder: image.make_image(build / "image-base.tar", folder, output),
    }
    for kind in kinds:
        if kind == "image" and (lack := image.lack()):
            say(f"Not making the image, which needs {lack}")
            continue
        say(f"Making the {kind}")
        (work / kind).mkdir()
        makers[kind](work / kind)
    if kinds == KINDS:
        shutil.copy(tree / BILL, output / f"gpupool-{VERSION}.cdx.json")
        write_checksums(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("output", type=Path, help="a folder, which is emptied first")
    parser.add_argument("--only", choices=["wheel", "deb"])
    options = parser.parse_args()
    os.umask(0o022)
    shutil.rmtree(options.output, ignore_errors=True)
    options.output.mkdir(parents=True)
    build = options.build.resolve()
    with tempfile.TemporaryDirectory(dir=build) as work:
        make([options.only] if options.only else KINDS, build, Path(work), options.output.resolve())
    print(*sorted(options.output.iterdir()), sep="\n")


main()
