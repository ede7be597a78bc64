"""What ./run release has made, and a root that has nothing but glibc 2.28."""

import os
import shutil
from pathlib import Path

from support.paths import ROOT

RELEASE = ROOT / "build/release"
TOOLCHAIN = (ROOT / ".deps/toolchain").resolve()
GLIBC = ("ld-linux*", "libc.so*", "libm.so*", "libdl.so*", "librt.so*", "libpthread.so*")
GLIBC += ("libutil.so*", "libresolv.so*", "libnss_files.so*")


def artefact(pattern):
    found = list(RELEASE.glob(pattern))
    assert len(found) == 1, f"./run release has not made {pattern}"
    return found[0]


def on_old_glibc(root: Path, *shared: Path):
    """The words that run a command in such a root. It sees those folders at their usual paths."""
    (sysroot,) = TOOLCHAIN.glob("*/sysroot")
    (root / "lib64").mkdir(parents=True)
    for pattern in GLIBC:
        for path in (sysroot / "lib64").glob(pattern):
            shutil.copy(path, root / "lib64")
    (root / "etc").mkdir()
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    folders = [Path("/dev"), Path("/proc"), *shared]
    for folder in [Path("/tmp"), *folders]:
        (root / folder.relative_to("/")).mkdir(parents=True, exist_ok=True)
    mounts = "".join(f'mount --rbind "{folder}" "$0{folder}"; ' for folder in folders)
    path = f"PATH={os.defpath}:/usr/sbin"
    return ("env", path, "unshare", "--mount", "sh", "-ec", mounts + 'exec chroot "$0" "$@"', root)
