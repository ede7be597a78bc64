"""Makes the library's option structs from Python's arguments."""

import ctypes
from collections.abc import Mapping
from typing import Any

from gpupool import _abi
from gpupool._abi import HEAPS, Heap
from gpupool._arguments import choice, milliseconds, optional_text, positive, text, unsigned


def sized(kind: type[ctypes.Structure], /, **members: object) -> Any:
    """A new struct that knows its size. ctypes passes it by pointer where a function wants one."""
    return kind(struct_size=ctypes.sizeof(kind), **members)


def lease_options(
    ttl: float | None,
    labels: Mapping[str, str] | None,
    external: bool,
    limit_bytes: int | None,
    tenant: str | None,
    **more: object,
) -> Any:
    pairs = [
        _abi.gpupool_label(text("a label's key", key), text(f"the label {key}", value))
        for key, value in (labels or {}).items()
    ]
    return sized(
        _abi.gpupool_lease_options,
        ttl_ms=milliseconds("ttl", ttl),
        labels=(_abi.gpupool_label * len(pairs))(*pairs),
        label_count=len(pairs),
        external=bool(external),
        limit_bytes=positive("limit_bytes", limit_bytes),
        tenant=optional_text("tenant", tenant),
        **more,
    )


def fit_options(
    compute_capability: tuple[int, int] | None,
    name: str | None,
    tenant: str | None,
    count: int,
    **flags: bool,
) -> Any:
    major, minor = compute_capability or (0, 0)
    return sized(
        _abi.gpupool_fit_options,
        compute_capability_major=unsigned("compute_capability", major, bits=31),
        compute_capability_minor=unsigned("compute_capability", minor, bits=31),
        name=optional_text("name", name),
        tenant=optional_text("tenant", tenant),
        count=positive("count", unsigned("count", count, bits=16)),
        **{key: bool(flag) for key, flag in flags.items()},
    )


def alloc_options(label: str | None, heap: Heap, **more: object) -> Any:
    number = choice("heap", heap, HEAPS)
    return sized(
        _abi.gpupool_alloc_options, label=optional_text("label", label), heap=number, **more
    )
