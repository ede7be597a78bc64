"""The licence texts and the bill of materials of what a tree bundles."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .project import BILL, LICENCES, TOOLCHAIN, VERSION, run

# It is compiled into the programs.
HEADER_ONLY = TOOLCHAIN / "include/xxhash.h"

INTRODUCTION = """\
gpupool bundles these libraries, as conda-forge built them. Only their names, their symbols' names
and their search paths were changed. Each folder here has one package's licence texts. The package
has its recipe in info/recipe, which says where its source is and holds any patches.

"""


def records_of(files: list[Path]) -> dict[Path, Any]:
    """conda's records of the packages that have these files."""
    wanted = {str(path.relative_to(TOOLCHAIN)) for path in files}
    records = {path: json.loads(path.read_text()) for path in TOOLCHAIN.glob("conda-meta/*.json")}
    if strays := wanted.difference(*(record["files"] for record in records.values())):
        raise SystemExit(f"no package has {', '.join(strays)}")
    return {path: each for path, each in sorted(records.items()) if wanted & set(each["files"])}


def copy_licences(record: Any, target: Path) -> None:
    unpacked = Path(record["extracted_package_dir"])
    sources = [unpacked / "info/licenses", unpacked / "share/licenses"]
    for source in filter(Path.is_dir, sources):
        shutil.copytree(source, target, dirs_exist_ok=True)
    if not target.exists():
        raise SystemExit(
            f"{unpacked} has no licence text. If micromamba's cache was emptied, "
            "remove .deps/toolchain and run this again."
        )


def find_gpl(folder: Path) -> Path:
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        if re.match(rb"\s*GNU GENERAL PUBLIC LICENSE\s+Version 3", path.read_bytes()):
            return path
    raise SystemExit("no bundled package has the text of the GPL, which GCC's libraries need")


def write_bill(source: str, target: Path, *flags: str) -> None:
    names = ("--source-name=gpupool", f"--source-version={VERSION}")
    output = f"--output=cyclonedx-json={target}"
    quiet = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "SYFT_FILE_METADATA_SELECTION": "none"}
    run("syft", "scan", source, *names, output, *flags, **quiet)


def add_notices(tree: Path, bundled: list[Path]) -> None:
    records = records_of([*bundled, HEADER_ONLY])
    folder = tree / LICENCES
    for record in records.values():
        copy_licences(record, folder / record["name"])
    # These packages have only the exception to the licence.
    gpl = find_gpl(folder)
    for record in records.values():
        if "GCC-exception" in record["license"]:
            shutil.copy(gpl, folder / record["name"] / "GPL-3.0")
    lines = ["{name} {version} {build}: {license}\n".format(**each) for each in records.values()]
    (folder / "README").write_text(INTRODUCTION + "".join(lines))

    with tempfile.TemporaryDirectory() as scanned:
        Path(scanned, "conda-meta").mkdir()
        for path in records:
            shutil.copy(path, Path(scanned, "conda-meta"))
        write_bill(
            f"dir:{scanned}", tree / BILL, "--override-default-catalogers=conda-meta-cataloger"
        )
