import pytest

from support.paths import BUILD
from support.processes import check


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installed tree that has since been moved."""
    folder = tmp_path_factory.mktemp("installed")
    check("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def installed(prefix):
    """The environment of someone who uses that tree."""
    (pc_file,) = prefix.rglob("gpupool.pc")
    return {"PKG_CONFIG_PATH": pc_file.parent, "LD_LIBRARY_PATH": pc_file.parents[1]}
