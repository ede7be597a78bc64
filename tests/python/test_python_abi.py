"""The package's idea of the C interface is the header's, and its own names are guarded."""

import ctypes
import dataclasses
import re
import runpy
import shutil
import sys

import pytest

import gpupool
from gpupool import _abi, _arguments, _layout
from support.paths import BUILD, CLI, ROOT
from support.processes import check
from support.python import package_settings

GUARD = runpy.run_path(str(ROOT / "tools/interface.py"))
SCALARS = {
    "size_t": ctypes.c_size_t,
    "uint64_t": ctypes.c_uint64,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "int32_t": ctypes.c_int32,
    "int": ctypes.c_int32,
    "uint8_t": ctypes.c_uint8,
    "double": ctypes.c_double,
    "gpupool_heap": ctypes.c_uint64,
    "gpupool_status": ctypes.c_int32,
    "gpupool_device_kind": ctypes.c_int32,
    "void": None,
}


@pytest.fixture(scope="module")
def header():
    return "\n".join(GUARD["c_facts"](BUILD / "lib/libgpupool.so", ROOT / "client/include"))


def agrees(c_type, kind):
    if array := re.fullmatch(r"char\[(\d+)\]", c_type):
        return kind is ctypes.c_char * int(array[1])
    if c_type.endswith("*"):
        return kind in (ctypes.c_void_p, ctypes.c_char_p) or hasattr(kind, "contents")
    return kind is SCALARS[c_type]


def test_every_struct_has_the_headers_layout(header):
    for name in gpupool.__all__:
        if dataclasses.is_dataclass(record := getattr(gpupool, name)) and name != "Device":
            _layout.struct_of(record)
    assert len(_abi.STRUCTS) > 20
    for c_name, struct in _abi.STRUCTS.items():
        members = re.findall(rf"^struct {c_name} \+(\d+) (\w+): (.*)", header, re.M)
        # The header may have grown at the end.
        members = members[: len(struct._fields_)]
        for (name, kind), (offset, c_member, c_type) in zip(struct._fields_, members, strict=True):
            assert getattr(struct, name).offset == int(offset), (c_name, name)
            assert name == c_member or (name[0] == "_" and c_member.endswith("_count"))
            assert agrees(c_type, kind), (c_name, name)


def test_every_function_has_the_headers_signature(header):
    for name, kinds in _abi.PROTOTYPES.items():
        found = re.search(rf"^function gpupool_{name}: (.*?)\((.*)\)$", header, re.M)
        parameters = re.sub(r"\(.*?\)", "", found[2]).split(", ") if found[2] else []
        assert all(map(agrees, [found[1], *parameters], kinds)), name
        assert len(kinds) == 1 + len(parameters), name


def test_the_constants_are_the_headers(header):
    constants = {k: int(v) for k, v in re.findall(r"^constant GPUPOOL_(\w+) = (\d+)", header, re.M)}
    name_of = _abi.LIBRARY.gpupool_status_name
    name_of.restype = ctypes.c_char_p
    statuses = {k: v for k, v in constants.items() if name_of(v).decode() == k}
    assert statuses == {status.name: status.value for status in gpupool.Status}
    for prefix, words in ("HEAP", _arguments.HEAPS), ("OPEN", _arguments.OPEN_MODES):
        numbers = [constants[f"{prefix}_{word.upper()}"] for word in words]
        assert numbers == list(range(1, len(words) + 1))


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
        ("_calls.py", "def closed(", "def is_closed(", False),
        ("_records.py", "    num_oom:", "    oom_count:", False),
        ("_errors.py", "(Error, LookupError)", "(Error)", False),
        ("torch/_shared.py", "keep: bool = False", "keep: bool = True", False),
        ("__init__.py", '    "Name",\n', "", False),
    ],
)
def test_the_guard_sees_changes_to_the_package(tmp_path, file, old, new, passes):
    package = shutil.copytree(ROOT / "client/python/gpupool", tmp_path / "gpupool")
    before = set(GUARD["python_facts"](package))
    source = (package / file).read_text()
    assert old in source
    (package / file).write_text(source.replace(old, new))
    assert (before <= set(GUARD["python_facts"](package))) == passes
