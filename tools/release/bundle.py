"""Gives an installed tree its own copy of every library but glibc.

The copies get private sonames and private symbols. Sonames alone would not do, since the loader
takes each symbol from the first library of the process that has it."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .project import TOOLCHAIN, run

GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util))\.so")
LINKER_SYMBOLS = {"_init", "_fini", "_end", "_edata", "__bss_start"}
# Some libraries read settings from the folder that they were installed in. On another machine
# anyone might create the toolchain's folder, but only root this one.
SAFE_PREFIX = b"/usr/lib/gpupool"


def programs_and_libraries(tree: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    files = (path for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(filter(is_elf, files))


def needed_by(path: Path) -> list[str]:
    return [
        name for name in run("patchelf", "--print-needed", path).split() if not GLIBC.match(name)
    ]


def find_libraries(tree: Path) -> dict[str, Path]:
    """The toolchain's files that the tree needs, by their sonames."""
    own = {path.name for path in tree.rglob("*.so*")}
    found: dict[str, Path] = {}
    waiting = programs_and_libraries(tree)
    while waiting:
        for name in set(needed_by(waiting.pop())) - own - set(found):
            found[name] = (TOOLCHAIN / "lib" / name).resolve(strict=True)
            waiting.append(found[name])
    return found


def symbols_of(libraries: Iterable[Path]) -> set[str]:
    listing = run("nm", "--dynamic", "--defined-only", "--without-symbol-versions", *libraries)
    # Those of type A are the names of versions.
    return set(re.findall(r"^[0-9a-f]+ [^A] (\S+)$", listing, re.MULTILINE))


def private_name(soname: str) -> str:
    return "libgpupool-" + soname.removeprefix("lib")


def forget_toolchain(path: Path) -> None:
    def moved(string: re.Match[bytes]) -> bytes:
        replaced = string[0].replace(bytes(TOOLCHAIN), SAFE_PREFIX)
        assert len(replaced) <= len(string[0])
        return replaced.ljust(len(string[0]), b"\0")

    path.write_bytes(re.sub(re.escape(bytes(TOOLCHAIN)) + b"[^\0]*", moved, path.read_bytes()))


def set_search_path(path: Path, *folders: Path) -> None:
    entries = (f"$ORIGIN/{os.path.relpath(folder, path.parent)}" for folder in folders)
    run("patchelf", "--force-rpath", "--set-rpath", ":".join(entries), path)


def bundle_libraries(tree: Path) -> list[Path]:
    """Returns the toolchain's files that it has copied."""
    libraries = find_libraries(tree)
    folder = tree / "lib/gpupool"
    for soname, source in libraries.items():
        shutil.copyfile(source, folder / private_name(soname))
    sysroot = Path(run("cc", "-print-sysroot").strip())
    glibc = [path for path in (sysroot / "lib64").glob("*.so.*") if GLIBC.match(path.name)]
    symbols = symbols_of(libraries.values()) - symbols_of(glibc) - LINKER_SYMBOLS

    def rewrite(path: Path, renames: str) -> None:
        run("strip", "--strip-unneeded", path)
        run("patchelf", "--remove-rpath", path)
        forget_toolchain(path)
        needed = needed_by(path)
        bundled = [name for name in needed if name in libraries]
        changes = [
            word for name in bundled for word in ("--replace-needed", name, private_name(name))
        ]
        if path.parent == folder:
            changes += ["--set-soname", path.name]
        if changes:
            run("patchelf", "--rename-dynamic-symbols", renames, path)
            run("patchelf", *changes, path)
        homes = {folder} if bundled else set()
        homes |= {next(tree.rglob(name)).parent for name in needed if name not in libraries}
        if homes:
            set_search_path(path, *sorted(homes))

    with tempfile.NamedTemporaryFile("w") as renames, ThreadPoolExecutor(os.cpu_count()) as pool:
        # Debuggers still demangle a name that has such a suffix.
        renames.writelines(f"{name} {name}.gpupool\n" for name in sorted(symbols))
        renames.flush()
        list(pool.map(lambda path: rewrite(path, renames.name), programs_and_libraries(tree)))
    return list(libraries.values())
