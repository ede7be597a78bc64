"""Turns the library's result structs into records. A record's annotations give its C layout."""

import ctypes
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

from gpupool import _abi
from gpupool._arguments import HEAPS
from gpupool._errors import Error, error_for

T = TypeVar("T")
UNLIMITED = 2**64 - 1


@dataclasses.dataclass(frozen=True)
class Member:
    c_type: Any
    convert: Callable[..., object]
    is_array: bool = False  # A pointer, followed by a count.


def decode(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def read_error(address: int) -> Error:
    message = decode(_abi.function("error_message")(address))
    return error_for(_abi.function("error_status")(address), message)


def characters(length: int) -> Member:
    return Member(ctypes.c_char * length, decode)


def enumeration(c_type: Any, names: Sequence[str]) -> Member:
    """The constants start at 1. A newer server may send one that has no name here."""
    by_value = dict(enumerate(names, 1))
    return Member(c_type, lambda value: by_value.get(value, "unknown"))


def pointer_to(record: type) -> Member:
    return Member(ctypes.c_void_p, lambda address: address and read(record, address))


def array_of(record: type) -> Member:
    return Member(
        ctypes.POINTER(ctypes.c_void_p),
        lambda addresses: tuple(read(record, address) for address in addresses),
        is_array=True,
    )


def _labels(labels: Sequence[Any]) -> dict[str, str]:
    return {decode(label.key): decode(label.value) for label in labels}


U64: TypeAlias = Annotated[int, Member(ctypes.c_uint64, int)]
I64: TypeAlias = Annotated[int, Member(ctypes.c_int64, int)]
U32: TypeAlias = Annotated[int, Member(ctypes.c_uint32, int)]
I32: TypeAlias = Annotated[int, Member(ctypes.c_int32, int)]
Size: TypeAlias = Annotated[int, Member(ctypes.c_size_t, int)]
Double: TypeAlias = Annotated[float, Member(ctypes.c_double, float)]
Flag32: TypeAlias = Annotated[bool, Member(ctypes.c_uint32, bool)]
Flag64: TypeAlias = Annotated[bool, Member(ctypes.c_uint64, bool)]
Limit: TypeAlias = Annotated[
    int | None, Member(ctypes.c_uint64, lambda value: None if value == UNLIMITED else value)
]
Text: TypeAlias = Annotated[str, Member(ctypes.c_char_p, decode)]
HeapName: TypeAlias = Annotated[str, enumeration(ctypes.c_uint64, HEAPS)]
Labels: TypeAlias = Annotated[dict[str, str], Member(ctypes.POINTER(_abi.Label), _labels, True)]
Ids: TypeAlias = Annotated[tuple[int, ...], Member(ctypes.POINTER(ctypes.c_uint64), tuple, True)]
Failure: TypeAlias = Annotated[
    Error | None, Member(ctypes.c_void_p, lambda address: address and read_error(address))
]


@functools.cache
def _members(record: Any) -> dict[str, Member]:
    return {name: kind.__metadata__[0] for name, kind in record.__annotations__.items()}


@functools.cache
def struct_of(record: Any) -> type[ctypes.Structure]:
    members = {"struct_size": getattr(record, "_size_type", ctypes.c_size_t)}
    for name, member in _members(record).items():
        members[name] = member.c_type
        if member.is_array:
            members[f"_{name}_count"] = ctypes.c_size_t
    return _abi.struct("gpupool" + re.sub("([A-Z])", r"_\1", record.__name__).lower(), **members)


def read(record: type[T], address: int) -> T:
    kind: type = record
    struct = struct_of(kind).from_address(address)
    values = []
    for name, member in _members(kind).items():
        value = getattr(struct, name)
        if member.is_array:
            value = value[: getattr(struct, f"_{name}_count")]
        values.append(member.convert(value))
    return record(*values)
