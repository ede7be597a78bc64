"""The package follows the C headers, and its own names are guarded."""

import ctypes
import re
import runpy
import shutil
import sys

import pytest

from gpupool import _abi
from support.paths import BUILD, CLI, ROOT
from support.processes import check, run
from support.python import PACKAGE, package_settings

GUARD = runpy.run_path(str(ROOT / "tools/interface.py"))


def test_the_structs_have_the_layouts_that_the_compiler_gives_them():
    facts = GUARD["c_facts"](BUILD / "lib/libgpupool.so", ROOT / "client/include")
    compiled = {fact.partition(":")[0] for fact in facts if fact.startswith("struct gpupool_")}
    generated = {
        f"struct {name} +{getattr(struct, member).offset:04} {member}"
        for name, struct in vars(_abi).items()
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure)
        for member, _ in struct._fields_
    }
    assert len(generated) > 300
    assert generated == {fact for fact in compiled if " +" in fact}


def generate(folder, header, old, new):
    """Generates the modules, from changed headers, into a copy of the package."""
    include = shutil.copytree(ROOT / "client/include/gpupool", folder / "include")
    source = (include / header).read_text()
    assert old in source
    (include / header).write_text(source.replace(old, new))
    package = shutil.copytree(PACKAGE / "gpupool", folder / "gpupool")
    script = ROOT / "client/python/bindings/generate.py"
    pycparser = re.search("^PYCPARSER_DIR:PATH=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    command = [sys.executable, "-B", script, "cc", include / "gpupool.h", package]
    return run(*command, PYTHONPATH=pycparser[1])


@pytest.mark.parametrize(
    ("header", "end", "addition", "question", "answer"),
    [
        (
            "devices.h",
            "} gpupool_memory_stats;",
            "uint64_t num_new;",
            "MemoryStats._read(MemoryStats._struct_type()(num_new=2**63)).num_new",
            2**63,
        ),
        ("client.h", "GPUPOOL_TLS_FAILED =", "GPUPOOL_NEW = 999,", "Status.NEW.value", 999),
    ],
    ids=["counter", "status"],
)
def test_an_addition_to_a_header_needs_no_python(tmp_path, header, end, addition, question, answer):
    result = generate(tmp_path, header, end, f"{addition} {end}")
    assert result.returncode == 0, result.stderr
    settings = package_settings() | {"PYTHONPATH": tmp_path, "LD_LIBRARY_PATH": BUILD / "lib"}
    output = check(sys.executable, "-c", f"from gpupool import *; print({question})", **settings)
    assert int(output) == answer


@pytest.mark.parametrize("member", ["uint64_t bit : 1;", "uint64_t many[2];", "void *anything;"])
def test_a_member_without_a_rule_stops_the_build(tmp_path, member):
    end = "} gpupool_memory_stats;"
    result = generate(tmp_path, "devices.h", end, f"{member} {end}")
    assert result.returncode == 1 and "no rule" in result.stderr


def test_importing_it_does_not_import_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "main.py").write_text("import gpupool.trace; print(gpupool.__version__)")
    version = check(sys.executable, tmp_path / "main.py", **package_settings())
    assert version.strip() == check(CLI, "--version").split()[1]


@pytest.mark.parametrize(
    ("file", "old", "new", "passes"),
    [
        ("_buffer.py", "def fill(self, value: int", "def fill(self, value: int, more=0", True),
        ("_buffer.py", "def fill(self, value: int", "def fill(self, value: int, more", False),
        ("_buffer.py", "def fill(self, value: int", "def fill(self, byte: int", False),
        ("_buffer.py", "def read_into(", "def readinto(", False),
        ("_resource.py", "def closed(", "def is_closed(", False),
        ("_records.py", "    num_oom:", "    oom_count:", False),
        ("_errors.py", "(Error, LookupError)", "(Error)", False),
        ("torch/_shared_module.py", "keep: bool = False", "keep: bool = True", False),
        ("__init__.py", '    "Name",\n', "", False),
    ],
)
def test_the_guard_sees_changes_to_the_package(tmp_path, file, old, new, passes):
    package = shutil.copytree(PACKAGE / "gpupool", tmp_path / "gpupool")
    before = set(GUARD["python_facts"](package))
    source = (package / file).read_text()
    assert old in source
    (package / file).write_text(source.replace(old, new))
    assert (before <= set(GUARD["python_facts"](package))) == passes
