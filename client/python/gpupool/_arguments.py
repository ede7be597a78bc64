"""Checks on the way in. ctypes would wrap a number, and cut a string at a NUL, without a word."""

import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from gpupool import _abi
from gpupool._errors import InvalidArgumentError

Heap: TypeAlias = Literal["device", "pinned", "write_combined", "managed"]
OpenMode: TypeAlias = Literal["fail", "wait", "create"]
Path: TypeAlias = str | os.PathLike[str]

# In the order of the C constants, which start at 1.
HEAPS: tuple[Heap, ...] = get_args(Heap)
OPEN_MODES: tuple[OpenMode, ...] = get_args(OpenMode)


def unsigned(what: str, value: int, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if not 0 <= number < 1 << bits:
        raise InvalidArgumentError(f"{what} must be from 0 to 2**{bits} - 1, not {number}")
    return number


def positive(what: str, value: int | None) -> int:
    """For a field in which the library takes 0 to mean the default, as None does here."""
    if value is not None and unsigned(what, value) == 0:
        raise InvalidArgumentError(f"{what} must be more than 0")
    return 0 if value is None else operator.index(value)


def milliseconds(what: str, seconds: float | None) -> int:
    """None gives 0, which is the default. So no time at all gives the least that is not 0."""
    if seconds is None:
        return 0
    if isinstance(seconds, str):
        raise TypeError(f"{what} must be a number of seconds, not {seconds!r}")
    if not seconds >= 0:
        raise InvalidArgumentError(f"{what} must be 0 or more seconds, not {seconds}")
    return max(1, math.ceil(min(seconds * 1000, 2.0**62)))


def text(what: str, value: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidArgumentError(f"{what} must not contain a NUL")
    # The library says what is wrong with text that is not UTF-8, and a path need not be.
    return value.encode(errors="surrogateescape")


def optional_text(what: str, value: Path | None) -> bytes | None:
    if value is None:
        return None
    return text(what, os.fspath(value) if isinstance(value, os.PathLike) else value)


def choice(what: str, value: str, choices: Sequence[str]) -> int:
    if (word := str(value).strip().lower()) not in choices:
        raise InvalidArgumentError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return choices.index(word) + 1


def lease_options(
    ttl: float | None,
    labels: Mapping[str, str] | None,
    external: bool,
    limit_bytes: int | None,
    tenant: str | None,
    **more: int,
) -> Any:
    pairs = [
        _abi.Label(text("a label's key", key), text(f"the label {key}", value))
        for key, value in (labels or {}).items()
    ]
    return _abi.sized(
        _abi.LeaseOptions,
        ttl_ms=milliseconds("ttl", ttl),
        labels=(_abi.Label * len(pairs))(*pairs),
        label_count=len(pairs),
        external=bool(external),
        limit_bytes=positive("limit_bytes", limit_bytes),
        tenant=optional_text("tenant", tenant),
        **more,
    )
