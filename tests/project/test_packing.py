"""The steps of a release that need no portable build, on small trees made for them."""

import importlib
import json
import shutil
import sys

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


def test_a_package_gets_the_gnu_texts_that_it_lacks(step, tmp_path):
    gpl, lgpl = (f"  GNU {kind}GENERAL PUBLIC LICENSE\n  Version 3" for kind in ("", "LESSER "))
    write(tmp_path, {"first/COPYING": gpl, "second/COPYING": lgpl})
    lend = step("notices").lend_gnu_texts
    for name in ("first", "second"):
        lend({"name": name, "license": "GPL-2.0-or-later OR LGPL-3.0-or-later"}, tmp_path)
        assert sorted(path.read_text() for path in (tmp_path / name).iterdir()) == [gpl, lgpl]
    with pytest.raises(SystemExit, match=r"LGPL-2\.1, which first needs"):
        lend({"name": "first", "license": "LGPL-2.1-or-later"}, tmp_path)


def test_the_bill_names_a_library_as_advisories_do(step, tmp_path):
    guesses = [{"name": name, "version": "1.2", "cpe": "guess"} for name in ("libcurl", "openssl")]
    bill = tmp_path / "bill"
    bill.write_text(json.dumps({"components": guesses}))
    step("notices").correct_cpes(bill)
    cpes = [each["cpe"] for each in json.loads(bill.read_text())["components"]]
    assert cpes == ["cpe:2.3:a:haxx:libcurl:1.2:*:*:*:*:*:*:*", "guess"]


@pytest.mark.parametrize("locale", ["LANG=C", "LC_CTYPE=C", "LC_CTYPE=C.UTF-8"])
def test_a_wheels_program_gets_the_locale_of_its_caller(tmp_path, locale):
    shutil.copy(ROOT / "client/python/_gpupool_programs.py", tmp_path)
    (tmp_path / "gpupool/bin").mkdir(parents=True)
    (tmp_path / "gpupool/bin/gpupool").symlink_to(shutil.which("env"))
    settings = [f"PYTHONPATH={tmp_path}", locale]
    script = "import _gpupool_programs; _gpupool_programs.gpupool()"
    assert check("env", "-i", *settings, sys.executable, "-c", script).splitlines() == settings
