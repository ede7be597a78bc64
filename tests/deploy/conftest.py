"""A base image made without a registry, and the project's images built on it."""

import shutil
import ssl
import tempfile

import pytest
from containers import Podman

from support.processes import check


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    check("debootstrap", "--variant=minbase", "bookworm", folder, timeout=1800)
    folder.chmod(0o755)
    # So that the root reaches the registries as this machine does.
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "etc/outer-ca.crt")
    shutil.copy("/etc/hosts", folder / "etc/hosts")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def store(base):
    """A podman that has the image base."""
    # Podman refuses a folder with as long a path as pytest's.
    with tempfile.TemporaryDirectory(prefix="gp-", dir="/tmp") as folder:
        podman = Podman(folder)
        archive = f"{folder}/base.tar"
        caches = ("--exclude=./var/cache/apt/*", "--exclude=./var/lib/apt/lists/*")
        check("tar", "-C", base, *caches, "-cf", archive, ".")
        podman("import", "--change=ENV PIP_CERT=/etc/outer-ca.crt", archive, "localhost/base")
        yield podman


@pytest.fixture(scope="session")
def images(store):
    """The same, with the images gpupool, gpupool-vault and gpupool-example."""
    store.build("gpupool")
    store("tag", "gpupool", "gpupool-vault")
    store.build("gpupool-example", "--target=example")
    return store


@pytest.fixture
def podman(images):
    yield images
    images.clear()
