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

# conda-forge's record differs from what idn2.h says.
CORRECTED_LICENCES = {"libidn2": "GPL-2.0-or-later OR LGPL-3.0-or-later"}

GNU_TITLES = {
    "GPL-3.0": rb"\s*GNU GENERAL PUBLIC LICENSE\s+Version 3",
    "LGPL-2.1": rb"\s*GNU LESSER GENERAL PUBLIC LICENSE\s+Version 2\.1",
    "LGPL-3.0": rb"\s*GNU LESSER GENERAL PUBLIC LICENSE\s+Version 3",
}
# The texts that a licence needs. GCC's exception and the third LGPL only add to the GPL.
GNU_TEXTS = {
    "GCC-exception": ["GPL-3.0"],
    "LGPL-2.1": ["LGPL-2.1"],
    "LGPL-3.0": ["LGPL-3.0", "GPL-3.0"],
}

# The vendor and product under which advisories list a package. syft would guess both from its name.
CPE_NAMES = {
    "gmp": "gmplib:gmp",
    "gnutls": "gnu:gnutls",
    "jansson": "jansson_project:jansson",
    "keyutils": "keyutils_project:keyutils",
    "krb5": "mit:kerberos_5",
    "libcurl": "haxx:libcurl",
    "libffi": "libffi_project:libffi",
    "libgrpc": "grpc:grpc",
    "libidn2": "gnu:libidn2",
    "libmicrohttpd": "gnu:libmicrohttpd",
    "libnghttp2": "nghttp2:nghttp2",
    "libtasn1": "gnu:libtasn1",
    "libunistring": "gnu:libunistring",
    "libzlib": "zlib:zlib",
    "nettle": "nettle_project:nettle",
    "p11-kit": "p11-kit_project:p11-kit",
    "protobuf-c": "protobuf-c_project:protobuf-c",
    "zstd": "facebook:zstandard",
}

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


def find_text(name: str, folder: Path) -> Path | None:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return next((path for path in files if re.match(GNU_TITLES[name], path.read_bytes())), None)


def lend_gnu_texts(record: Any, folder: Path) -> None:
    """Some packages lack a text of their own licence, which another one in the folder has."""
    own = folder / record["name"]
    needed = {name for key in GNU_TEXTS if key in record["license"] for name in GNU_TEXTS[key]}
    for name in needed:
        if find_text(name, own):
            continue
        if not (text := find_text(name, folder)):
            raise SystemExit(f"no bundled package has the {name}, which {record['name']} needs")
        shutil.copy(text, own / name)


def write_bill(source: str, target: Path, *flags: str) -> None:
    names = ("--source-name=gpupool", f"--source-version={VERSION}")
    output = f"--output=cyclonedx-json={target}"
    quiet = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "SYFT_FILE_METADATA_SELECTION": "none"}
    run("syft", "scan", source, *names, output, *flags, **quiet)


def correct_cpes(path: Path) -> None:
    bill = json.loads(path.read_text())
    for each in bill["components"]:
        if each["name"] in CPE_NAMES:
            each["cpe"] = f"cpe:2.3:a:{CPE_NAMES[each['name']]}:{each['version']}:*:*:*:*:*:*:*"
    path.write_text(json.dumps(bill))


def add_notices(tree: Path, bundled: list[Path]) -> None:
    records = records_of([*bundled, HEADER_ONLY])
    folder = tree / LICENCES
    for record in records.values():
        record["license"] = CORRECTED_LICENCES.get(record["name"], record["license"])
        copy_licences(record, folder / record["name"])
    for record in records.values():
        lend_gnu_texts(record, folder)
    lines = ["{name} {version} {build}: {license}\n".format(**each) for each in records.values()]
    (folder / "README").write_text(INTRODUCTION + "".join(lines))

    with tempfile.TemporaryDirectory() as scanned:
        Path(scanned, "conda-meta").mkdir()
        for path, record in records.items():
            Path(scanned, "conda-meta", path.name).write_text(json.dumps(record))
        write_bill(
            f"dir:{scanned}", tree / BILL, "--override-default-catalogers=conda-meta-cataloger"
        )
    correct_cpes(tree / BILL)
