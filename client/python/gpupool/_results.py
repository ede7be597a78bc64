"""Turns what the library reports into Python's values."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpupool import _abi
from gpupool._errors import Error, error_for

UNLIMITED = 2**64 - 1


def decode(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def labels(pairs: Iterable[Any]) -> dict[str, str]:
    return {decode(pair.key): decode(pair.value) for pair in pairs}


def limit(number: int) -> int | None:
    return None if number == UNLIMITED else number


def word(words: Mapping[int, str], number: int) -> str:
    """A newer server may send a number that has no word here."""
    return words.get(number, "unknown")


def read_error(address: int) -> Error:
    """The exception for a gpupool_error, which stays the caller's."""
    message = decode(_abi.gpupool_error_message(address))
    return error_for(_abi.gpupool_error_status(address), message)


def take_error(address: int) -> Error:
    """The exception for a gpupool_error, which this frees."""
    try:
        return read_error(address)
    finally:
        _abi.gpupool_error_free(address)
