"""Writes gpupool/_abi.py, which has the headers' constants, structs and functions for ctypes."""

from collections.abc import Iterator

from headers import Headers, Type

OPENING = '''\
"""libgpupool's constants, structs and functions, for ctypes. The build generates this file."""

import ctypes
import enum
from typing import Literal, TypeAlias

from gpupool import _native

# Symbols are also found in what the extension links, so this is the very same libgpupool. ctypes
# releases the GIL around every call.
LIBRARY = ctypes.CDLL(_native.__file__)
'''

# The enums that are lower-case words in Python. For the prefix of each one's constants, this has
# the name of the words' type, and of the table that gives the word for a number.
WORD_ENUMS = {
    "GPUPOOL_CACHE_": ("CacheVerb", "CACHE_VERBS"),
    "GPUPOOL_DEVICE_": ("DeviceKind", "DEVICE_KINDS"),
    "GPUPOOL_EVENT_": ("EventKind", "EVENT_KINDS"),
    "GPUPOOL_HEAP_": ("Heap", "HEAPS"),
    "GPUPOOL_OPEN_": ("OpenMode", "OPEN_MODES"),
    "GPUPOOL_ROLE_": ("Role", "ROLES"),
    "GPUPOOL_TRANSPORT_": ("Transport", "TRANSPORTS"),
}


def _status(headers: Headers) -> Iterator[str]:
    (constants,) = (enum for enum in headers.enums if "GPUPOOL_OK" in enum)
    yield "\nclass Status(enum.IntEnum):"
    yield '    """gpupool_status."""\n'
    for name, number in constants.items():
        yield f"    {name.removeprefix('GPUPOOL_')} = {number}"


def _word_enums(headers: Headers) -> Iterator[str]:
    yield "\n"
    for prefix, (type_name, table_name) in WORD_ENUMS.items():
        (constants,) = (enum for enum in headers.enums if all(n.startswith(prefix) for n in enum))
        words = {number: name.removeprefix(prefix).lower() for name, number in constants.items()}
        yield f"{type_name}: TypeAlias = Literal{list(words.values())}"
        yield f"{table_name}: dict[int, {type_name}] = {words}"


def _ctype(headers: Headers, kind: Type) -> str:
    """The expression for a type in ctypes."""
    if kind.array_length is not None:
        return f"{_ctype(headers, Type(kind.name, kind.pointers))} * {kind.array_length}"
    if kind == Type("char", pointers=1):
        return "ctypes.c_char_p"
    if kind.pointers == 1 and (kind.name == "void" or kind.name in headers.opaque_types):
        return "ctypes.c_void_p"
    if kind.pointers > 0:
        return f"ctypes.POINTER({_ctype(headers, kind.target())})"
    if kind.name in headers.structs:
        return kind.name
    if kind.name in headers.aliases:
        return _ctype(headers, headers.aliases[kind.name])
    if kind.name == "void":
        return "None"
    if kind.name == "size_t":
        return "ctypes.c_size_t"
    return f"ctypes.c_{kind.name.removesuffix('_t')}"


def _structs(headers: Headers) -> Iterator[str]:
    for name, members in headers.structs.items():
        yield f"\n\nclass {name}(ctypes.Structure):"
        # Without this, ctypes would take a member that is misspelled for a new attribute.
        yield "    __slots__ = ()"
        yield "    _fields_ = ("
        for member, kind in members.items():
            yield f"        ({member!r}, {_ctype(headers, kind)}),"
        yield "    )"


def _functions(headers: Headers) -> Iterator[str]:
    yield ""
    for name, function in headers.functions.items():
        parameters = ", ".join(_ctype(headers, kind) for kind in function.parameters)
        yield f"\n{name} = LIBRARY.{name}"
        yield f"{name}.argtypes = [{parameters}]"
        yield f"{name}.restype = {_ctype(headers, function.result)}"


def abi_module(headers: Headers) -> Iterator[str]:
    yield OPENING
    yield from _status(headers)
    yield from _word_enums(headers)
    yield from _structs(headers)
    yield from _functions(headers)
