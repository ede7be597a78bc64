"""Writes gpupool/_records.py, which has a dataclass for each struct that the library reports.

A record has its struct's members, in their order. So a new member of a struct needs nothing here,
unless it is a number that stands for a flag, a limit or a word."""

import dataclasses
from collections.abc import Iterator

from headers import Headers, Type

OPENING = '''\
"""What the library reports, field by field as in gpupool.h. The build generates this file."""

from dataclasses import dataclass
from typing import Any

from gpupool import _abi, _errors, _results
from gpupool._typing import Self'''

# The structs that become records, each with its docstring.
RECORDS = {
    "gpupool_device_properties": (
        "What a device is. Figures that only a GPU has are 0 on the host device."
    ),
    "gpupool_memory_stats": (
        "One snapshot of the device heap, for all of the device's clients together."
    ),
    "gpupool_heap_stats": "The same figures for one heap. One that the device lacks has all zero.",
    "gpupool_extended_stats": "A snapshot as DotCompute's CudaMemoryStatisticsExtended.",
    "gpupool_cal_status": "A snapshot as AMD CAL's CALdevicestatus, in whole MiB.",
    "gpupool_drain_info": "Whether a daemon stops, and what holds that up or is discarded.",
    "gpupool_holder_info": "A lease, and what it holds of one heap.",
    "gpupool_unheld_name_info": "A sealed name that no lease holds, and what it takes of one heap.",
    "gpupool_tenant_info": "One tenant on one device. Without a quota, `quota_bytes` is None.",
    "gpupool_lease_info": "A lease, as its server sees it.",
    "gpupool_process_info": "Another process on a GPU.",
    "gpupool_device_info": "All that a server says of one device. `device` is its ordinal.",
    "gpupool_server_info": (
        "One server. If it gave no list, `error` says why and the rest is empty."
    ),
    "gpupool_health_info": (
        "Whether a server takes new work, and whether only a restart will cure it."
    ),
    "gpupool_mapping_info": "A process's mapping, known by the lease through which it was made.",
    "gpupool_revocation_info": (
        "What a revoked lease and its children held, and what they still map."
    ),
    "gpupool_allocation_info": "An allocation, with its holders and up to 8 of its mappings.",
    "gpupool_name_info": "A name. `expires_in_ms` is None unless it is lingering.",
    "gpupool_namespace_info": "A namespace of the cache, and what its values take.",
    "gpupool_clear_info": "What the clear of a namespace took from one server.",
    "gpupool_layout_info": (
        "An extent of physical memory, whose `allocation_id` is 0, or a block on extents."
    ),
    "gpupool_event_info": "A refusal, a lost lease, an evicted name or an overrun.",
    "gpupool_fit_info": "A device with room, or with `device` None a server that gave no answer.",
}

# The members that are True or False.
FLAGS = {
    "evictable", "external", "has_tensor_cores", "has_token", "has_vault", "is_guest",
    "keep", "live", "local", "mappable",
    "measured", "orphaned", "prefix_continuation_bit_exact", "ready", "sealed", "stopping",
    "supports_bf16", "supports_fp16", "supports_fp8_e4m3", "wrapped",
}  # fmt: skip
# The members that are None for GPUPOOL_UNLIMITED.
LIMITS = {"gpupool_name_info.expires_in_ms", "gpupool_tenant_info.quota_bytes"}
# The members that are words, by their type or by their name, each with its table in _abi.py.
WORDS = {
    "gpupool_device_kind": "DEVICE_KINDS",
    "gpupool_heap": "HEAPS",
    "gpupool_event_info.kind": "EVENT_KINDS",
    "gpupool_server_info.role": "ROLES",
}
# The pointers to records that may be NULL.
OPTIONAL = {"gpupool_fit_info.device"}


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    annotation: str
    value: str
    """The expression that reads it from a variable named `struct`."""


def _class_name(struct: str) -> str:
    return struct.removeprefix("gpupool_").title().replace("_", "")


def _array_field(name: str, item: Type, count: str) -> Field:
    items = f"struct.{name}[: struct.{count}]"
    if item == Type("gpupool_label"):
        return Field(name, "dict[str, str]", f"_results.labels({items})")
    if item == Type("uint64_t"):
        return Field(name, "tuple[int, ...]", f"tuple({items})")
    if item.name in RECORDS and item.pointers == 1:
        record = _class_name(item.name)
        value = f"tuple({record}._read(item.contents) for item in {items})"
        return Field(name, f"tuple[{record}, ...]", value)
    raise SystemExit(f"{name}: the Python bindings have no rule for an array of {item}")


def _single_field(struct: str, name: str, kind: Type) -> Field:
    full_name, member = f"{struct}.{name}", f"struct.{name}"
    if kind.name == "char":
        return Field(name, "str", f"_results.decode({member})")
    if kind == Type("gpupool_error", pointers=1):
        value = f"_results.read_error({member}) if {member} else None"
        return Field(name, "_errors.Error | None", value)
    if kind.name in RECORDS and kind.pointers == 1:
        record = _class_name(kind.name)
        value = f"{record}._read({member}.contents)"
        if full_name in OPTIONAL:
            return Field(name, f"{record} | None", f"{value} if {member} else None")
        return Field(name, record, value)
    if kind != Type(kind.name):
        raise SystemExit(f"{full_name}: the Python bindings have no rule for {kind}")

    table = WORDS.get(full_name) or WORDS.get(kind.name)
    if table:
        return Field(name, "str", f"_results.word(_abi.{table}, {member})")
    if name in FLAGS:
        return Field(name, "bool", f"bool({member})")
    if full_name in LIMITS:
        return Field(name, "int | None", f"_results.limit({member})")
    return Field(name, "float" if kind.name == "double" else "int", member)


def _fields(struct: str, members: dict[str, Type]) -> Iterator[Field]:
    """A pointer that a `size_t ..._count` follows is an array, and the two make one field."""
    left = [name for name in members if name != "struct_size"]
    while left:
        name = left.pop(0)
        has_count = left and left[0].endswith("_count") and members[left[0]] == Type("size_t")
        if members[name].pointers > 0 and has_count:
            yield _array_field(name, members[name].target(), count=left.pop(0))
        else:
            yield _single_field(struct, name, members[name])


def _record(struct: str, members: dict[str, Type]) -> Iterator[str]:
    fields = list(_fields(struct, members))
    yield "\n\n@dataclass(frozen=True)"
    yield f"class {_class_name(struct)}:"
    yield f'    """{RECORDS[struct]}"""\n'
    for field in fields:
        yield f"    {field.name}: {field.annotation}"
    yield "\n    @staticmethod"
    yield "    def _struct_type() -> Any:"
    yield f"        return _abi.{struct}"
    yield "\n    @classmethod"
    yield "    def _read(cls, struct: Any) -> Self:"
    yield "        return cls("
    for field in fields:
        yield f"            {field.value},"
    yield "        )"


def records_module(headers: Headers) -> Iterator[str]:
    yield OPENING
    for struct, members in headers.structs.items():
        if struct in RECORDS:
            yield from _record(struct, members)
