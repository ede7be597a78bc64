"""The compatibility guard: a released name keeps its place and its type."""

import shutil
import sys

import pytest

from support.paths import BUILD, ROOT
from support.processes import run

RECORD = ROOT / "tests/project/interface.txt"


def guard(*flags):
    return run(sys.executable, ROOT / "tools/interface.py", "--build", BUILD, *flags)


def test_the_interface_is_as_recorded():
    result = guard()
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_new_name_fails_until_it_is_recorded(tmp_path):
    fact = "flag gpupoold --listen"
    record = tmp_path / "record"
    record.write_text(RECORD.read_text().replace(f"{fact}\n", ""))
    result = guard("--record", record)
    assert result.returncode == 1 and f"not yet guarded: {fact}\n" in result.stdout
    assert guard("--record", record, "--update").returncode == 0
    assert guard("--record", record).returncode == 0


def test_only_gpupool_symbols_are_exported():
    symbols = run("nm", "-D", "--defined-only", "-j", BUILD / "lib/libgpupool.so").stdout.split()
    assert symbols and all(name.lower().startswith("gpupool_") for name in symbols)


@pytest.mark.parametrize(
    ("header", "old", "new", "passes"),
    [
        ("client.h", "} gpupool_options;", "uint64_t more; } gpupool_options;", True),
        ("clika_rt.h", "} clika_rt_api;", "void (*more)(void); } clika_rt_api;", True),
        ("client.h", "uint64_t timeout_ms;", "uint64_t first, timeout_ms;", False),
        ("client.h", "uint64_t timeout_ms;", "uint64_t timeout;", False),
        ("devices.h", "char uuid[64];", "char uuid[60];", False),
        ("client.h", "GPUPOOL_FORKED = 17", "GPUPOOL_FORKED = 99", False),
        ("memory.h", "void *target, uint8_t value", "void *target, int value", False),
        ("clika_rt.h", "} clika_rt_memory_stats;", "uint64_t n; } clika_rt_memory_stats;", False),
        ("clika_rt.h", "void (*error_free)", "void (*more)(void), (*error_free)", False),
    ],
)
def test_the_guard_sees_changes_to_the_headers(tmp_path, header, old, new, passes):
    include = shutil.copytree(ROOT / "client/include", tmp_path / "include")
    path = include / "gpupool" / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    result = guard("--include", include, "--record", shutil.copy(RECORD, tmp_path), "--update")
    assert (result.returncode == 0, "changed or removed" not in result.stdout) == (passes, passes)


@pytest.mark.parametrize(
    "fact",
    [
        "field gpupool.v1.Range.offset = 9: uint64",
        "symbol gpupool_gone@@GPUPOOL_0.1",
        "flag gpupool stats --gone",
    ],
)
def test_the_record_cannot_be_updated_past_a_removal(tmp_path, fact):
    record = tmp_path / "record"
    record.write_text(f"{RECORD.read_text()}{fact}\n")
    result = guard("--record", record, "--update")
    assert (result.returncode, result.stdout) == (1, f"changed or removed: {fact}\n")
    assert fact in record.read_text()
