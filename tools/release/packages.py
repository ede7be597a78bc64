"""The tree as a tarball and as system packages, and the chart."""

import shutil
import tarfile
from pathlib import Path

from .project import MACHINE, ROOT, VERSION, run


def make_tarball(tree: Path, output: Path) -> None:
    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = "root"
        return member

    name = f"gpupool-{VERSION}-linux-{MACHINE}"
    with tarfile.open(output / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
        # It lists no folders. tar would give their modes to a prefix's own, and replace its links.
        for path in sorted(tree.rglob("*")):
            if not path.is_dir():
                archive.add(path, name / path.relative_to(tree), filter=as_roots)


def make_package(kind: str, tree: Path, work: Path, output: Path) -> None:
    """The kind is deb or rpm."""
    usr = shutil.copytree(tree, work / "usr", symlinks=True)
    # Every system's pkg-config looks in this folder, and Red Hat's not in /usr/lib.
    pc_file = usr / "lib/pkgconfig/gpupool.pc"
    pc_file.write_text(
        pc_file.read_text()
        .replace("${pcfiledir}/../..", "/usr")
        .replace("${pcfiledir}/..", "/usr/lib")
    )
    pc_file.parent.rename(usr / "share/pkgconfig")
    config = ("--config", ROOT / "packaging/release.cmake")
    run("cpack", *config, "-G", kind.upper(), "-R", VERSION, "-B", work, GPUPOOL_TREE=usr)
    (package,) = work.glob(f"*.{kind}")
    shutil.move(package, output)


def make_chart(work: Path, output: Path) -> None:
    chart = shutil.copytree(ROOT / "docker/helm/gpupool", work / "gpupool")
    shutil.copy(ROOT / "LICENSE", chart)
    run("helm", "package", chart, "--destination", output)
