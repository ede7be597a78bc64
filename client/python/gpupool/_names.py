"""The calls with which a lease opens, seals and abandons names."""

import contextlib
import ctypes
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

from gpupool import _abi, _native
from gpupool._abi import OPEN_MODES, OpenMode
from gpupool._arguments import choice, milliseconds, text
from gpupool._calls import WAIT_STEP_MS, call
from gpupool._errors import DeadlineExceededError, Error
from gpupool._native import Handle
from gpupool._options import sized
from gpupool._resource import Resource


@dataclasses.dataclass(frozen=True)
class Contents:
    """What opening a name gives. The name's writer gets no blocks and no metadata."""

    is_writer: bool
    blocks: list[Handle]
    metadata: bytes


def _take_contents(pointer: Any, lease: Handle) -> Contents:
    """Takes over a gpupool_contents, and the blocks in it."""
    struct = pointer.contents
    contents = Contents(
        is_writer=bool(struct.writer),
        blocks=[Handle(_native.BLOCK, block, lease) for block in struct.pointers[: struct.count]],
        metadata=ctypes.string_at(struct.metadata, struct.metadata_size),
    )
    _abi.gpupool_contents_free(pointer)
    return contents


class NameCalls:
    """Makes one lease's calls, and remembers which names it is writing.

    Each method is given the lease, because a reference to it would be a cycle, and a lease that is
    garbage would then not be released at once.
    """

    def __init__(self) -> None:
        self._writing: set[bytes] = set()

    def open(
        self, lease: Resource, name: str, mode: OpenMode, mapped: bool, timeout: float | None
    ) -> Contents:
        key, number = text("the name", name), choice("mode", mode, OPEN_MODES)
        deadline = math.inf
        if timeout is not None:
            deadline = time.monotonic() + milliseconds("timeout", timeout) / 1000
        while True:
            left_ms = milliseconds("timeout", max(deadline - time.monotonic(), 0))
            wait_ms = min(left_ms, WAIT_STEP_MS)
            options = sized(
                _abi.gpupool_open_options, mode=number, mapped=bool(mapped), wait_ms=wait_ms
            )
            try:
                return self._try_open(lease, key, options)
            except DeadlineExceededError as error:
                # A server that hangs gives the same status, with another message.
                if "the wait is over" not in str(error):
                    raise
                if time.monotonic() >= deadline:
                    message = f"the name {name!r} was not sealed within {timeout} s"
                    raise DeadlineExceededError(message) from None
            except KeyboardInterrupt:
                # The call may have made this lease the writer, and the caller will never know.
                if key not in self._writing:
                    self.abandon(lease, key)
                raise

    def _try_open(self, lease: Resource, key: bytes, options: Any) -> Contents:
        out = ctypes.POINTER(_abi.gpupool_contents)()
        with lease._pin() as pin:
            try:
                call(_abi.gpupool_name_open, pin, key, options, ctypes.byref(out))
            finally:
                # Ctrl-C is raised once the call has returned, perhaps with success.
                if out:
                    contents = _take_contents(out, pin)
        if contents.is_writer:
            self._writing.add(key)
        return contents

    def seal(self, lease: Resource, key: bytes, buffers: Sequence[Resource], options: Any) -> None:
        with contextlib.ExitStack() as pins:
            addresses = [pins.enter_context(buffer._pin()).address for buffer in buffers]
            array = (ctypes.c_void_p * len(addresses))(*addresses)
            call(_abi.gpupool_name_seal, lease, key, array, len(addresses), options)
        self._writing.discard(key)

    def abandon(self, lease: Resource, key: bytes) -> None:
        self._writing.discard(key)
        # Whatever keeps the server from hearing this also ends the lease, which frees the name too.
        with contextlib.suppress(Error, ValueError):
            call(_abi.gpupool_name_abandon, lease, key)

    def abandon_all(self, lease: Resource) -> None:
        for key in self._writing.copy():
            self.abandon(lease, key)
