"""The steps of a release that need no portable build, on small trees made for them."""

import importlib

import pytest

from support.paths import ROOT
from support.processes import check


@pytest.fixture
def step(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"tools.release.{name}")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_unpacking_the_tarball_leaves_a_prefixs_folders_as_they_are(step, tmp_path):
    write(tmp_path / "tree", {"share/gpupool/file": "ours", "share/man/man1/page": "ours"})
    (tmp_path / "tree/share/gpupool/link").symlink_to("file")
    step("packages").make_tarball(tmp_path / "tree", tmp_path)
    prefix = tmp_path / "prefix"
    write(prefix, {"man/theirs": "theirs"})
    (prefix / "share").mkdir(mode=0o700)
    (prefix / "share/man").symlink_to("../man")
    check("tar", "-C", prefix, "--strip-components=1", "-xf", *tmp_path.glob("*.tar.gz"))
    assert (prefix / "share").stat().st_mode & 0o777 == 0o700
    assert (prefix / "share/man/theirs").exists() and (prefix / "man/man1/page").exists()
    assert (prefix / "share/gpupool/link").readlink().name == "file"
