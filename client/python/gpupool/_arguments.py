"""Checks the caller's arguments. ctypes would silently wrap a number, or cut a string at a NUL."""

import math
import operator
import os
from collections.abc import Mapping
from typing import TypeAlias

from gpupool._errors import InvalidArgumentError

Path: TypeAlias = str | os.PathLike[str]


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
    if value is None:
        return 0
    number = unsigned(what, value)
    if number == 0:
        raise InvalidArgumentError(f"{what} must be more than 0")
    return number


def milliseconds(what: str, seconds: float | None) -> int:
    """None gives 0, which the library takes to mean the default. So 0 seconds gives 1 ms."""
    if seconds is None:
        return 0
    if isinstance(seconds, str):
        raise TypeError(f"{what} must be a number of seconds, not {seconds!r}")
    # This form also refuses NaN.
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
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return text(what, value)


def choice(what: str, value: str, words: Mapping[int, str]) -> int:
    """The number of the C constant that a word stands for."""
    wanted = str(value).strip().lower()
    for number, word in words.items():
        if word == wanted:
            return number
    raise InvalidArgumentError(f"{what} must be one of {', '.join(words.values())}, not {value!r}")
