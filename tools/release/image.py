"""docker/Dockerfile's image, around the release's Debian package. It needs no registry."""

import os
import shutil
from pathlib import Path

from .notices import write_bill
from .project import MACHINE, ROOT, VERSION, run

# What a container engine makes of the chart's default, gpupool:VERSION.
NAME = f"docker.io/library/gpupool:{VERSION}"
# What debootstrap leaves of this machine and of its downloads.
LEFT_OUT = ["dev/*", "etc/hostname", "etc/resolv.conf", "var/cache/apt/*", "var/lib/apt/lists/*"]
# debootstrap lists only the release itself, without what has been mended since.
LATER_SOURCES = """\
deb http://deb.debian.org/debian bookworm-updates main
deb http://deb.debian.org/debian-security bookworm-security main
"""
# No image is pulled, so there is no signature to check.
POLICY = '{"default": [{"type": "insecureAcceptAnything"}]}'


def lack() -> str | None:
    """What this machine would need to make the image."""
    if os.geteuid() != 0:
        return "root"
    return None if shutil.which("debootstrap") else "debootstrap"


def make_base(archive: Path, work: Path) -> None:
    run("debootstrap", "--variant=minbase", "bookworm", work / "root")
    left_out = (f"--exclude=./{pattern}" for pattern in LEFT_OUT)
    run("tar", "-C", work / "root", *left_out, "-cf", work / "base.tar", ".")
    (work / "base.tar").rename(archive)


def make_image(base: Path, work: Path, output: Path) -> None:
    """`base` is Debian 12 as a tar file. It is made if it is not there."""
    if not base.exists():
        make_base(base, work)
    (work / "policy.json").write_text(POLICY)
    policy = f"--signature-policy={work}/policy.json"

    def buildah(*words: str | Path) -> str:
        store = (f"--root={work}/store", f"--runroot={work}/run", "--storage-driver=vfs")
        # It will not start without netavark, though it makes no network here.
        helpers = (ROOT / ".deps/release-tools/lib/podman").resolve()
        return run("buildah", *store, *words, CONTAINERS_HELPER_BINARY_DIR=helpers).strip()

    container = buildah("from", policy, "scratch")
    buildah("add", container, base, "/")
    (work / "updates.list").write_text(LATER_SOURCES)
    buildah("add", container, work / "updates.list", "/etc/apt/sources.list.d/")
    buildah("config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", container)
    buildah("commit", policy, "--rm", container, "localhost/base")

    # It stands in for the stage that would compile the package.
    stage = work / "stage/src/build/package"
    stage.mkdir(parents=True)
    shutil.copy(next(output.glob("*.deb")), stage)
    buildah(
        *("build", policy, "--isolation=chroot", "--pull=never", "--build-arg=BASE=localhost/base"),
        *(f"--build-context=build={work}/stage", "-f", ROOT / "docker/Dockerfile"),
        # It would otherwise raise these, which a container may forbid.
        *("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"),
        *("-t", NAME, work / "stage"),
    )
    stem = output / f"gpupool-{VERSION}-{MACHINE}"
    buildah("push", policy, NAME, f"oci-archive:{stem}.oci.tar:{NAME}")
    catalogers = "--override-default-catalogers=dpkg-db-cataloger,sbom-cataloger"
    write_bill(f"oci-archive:{stem}.oci.tar", Path(f"{stem}.oci.cdx.json"), catalogers)
