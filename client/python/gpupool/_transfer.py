"""Asynchronous, scattered copies."""

import asyncio
import contextlib
import copy
import ctypes
import os
import select
import threading
import weakref
from collections.abc import Generator, Iterable
from typing import Any, Self, TypeAlias

from gpupool import _abi
from gpupool._arrays import Array, borrow
from gpupool._buffer import BufferBase
from gpupool._calls import call
from gpupool._errors import Error, InvalidArgumentError
from gpupool._native import Handle
from gpupool._resource import Resource
from gpupool._results import take_error

Piece: TypeAlias = "tuple[BufferBase, Array] | tuple[BufferBase, Array, int]"


class _Running:
    """The library's transfer, and all that it may touch until it has ended."""

    def __init__(self) -> None:
        self.address = ctypes.c_void_p()
        self.kept = contextlib.ExitStack()
        self.descriptor: int | None = None
        self.error: Error | None = None

    def finish(self) -> None:
        address, self.address = self.address, ctypes.c_void_p()
        error = _abi.gpupool_transfer_finish(address)
        if error:
            self.error = take_error(error)
        self.kept.close()

    def discard(self) -> None:
        self.finish()
        if self.descriptor is not None:
            os.close(self.descriptor)


class Transfer:
    """A copy under way, from `Client.write_async` or `Client.read_async`. It can be awaited.

    It keeps its buffers and arrays alive until one of its methods finds that it has ended. If it
    becomes garbage before that, its finalizer waits for the end.
    """

    def __init__(self, client: Resource, pieces: Iterable[Piece], writes: bool) -> None:
        self._lock = threading.Lock()
        running = _Running()
        self._running = running
        weakref.finalize(self, running.discard)
        try:
            listed = self._list_pieces(client, pieces, writes)
            pin = running.kept.enter_context(client._pin())
            function = _abi.gpupool_write_async if writes else _abi.gpupool_read_async
            array = (_abi.gpupool_piece * len(listed))(*listed)
            call(function, pin, array, len(listed), ctypes.byref(running.address))
        except BaseException:
            running.finish()
            raise

    def _list_pieces(self, client: Resource, pieces: Iterable[Piece], writes: bool) -> list[Any]:
        """The target, source and size of each piece, whose memory it keeps until the end."""
        kept, listed = self._running.kept, []
        # By the id of the buffer, which is kept here so that no other gets that id.
        pins: dict[int, tuple[BufferBase, Handle]] = {}
        for buffer, data, *offset in pieces:
            if buffer._client is not client:
                raise InvalidArgumentError("a buffer belongs to another client")
            if id(buffer) not in pins:
                pins[id(buffer)] = buffer, kept.enter_context(buffer._pin())
            host, size = kept.enter_context(borrow(data, to_fill=not writes))
            start = buffer._check_range(offset[0] if offset else 0, size)
            device = pins[id(buffer)][1].address + start
            listed.append((device, host, size) if writes else (host, device, size))
        return listed

    def done(self) -> bool:
        with self._lock:
            running = self._running
            if running.address and _abi.gpupool_transfer_wait(running.address, 0):
                running.finish()
            return not running.address

    def fileno(self) -> int:
        """For select or an event loop: it is readable once the transfer has ended."""
        with self._lock:
            running = self._running
            if running.descriptor is None and running.address:
                out = ctypes.c_int()
                call(_abi.gpupool_transfer_descriptor, running.address, ctypes.byref(out))
                running.descriptor = os.dup(out.value)
            elif running.descriptor is None:
                running.descriptor = os.eventfd(1)
            return running.descriptor

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended, or does within that many seconds."""
        if not self.done():
            poll = select.poll()
            poll.register(self, select.POLLIN)
            poll.poll(None if timeout is None else min(1000 * max(timeout, 0), 2**31 - 1))
        return self.done()

    def cancel(self) -> None:
        """Asks it to end soon, with the status CANCELLED unless it is done first."""
        with self._lock:
            _abi.gpupool_transfer_cancel(self._running.address)

    def result(self) -> None:
        """Waits for its end, and raises its error if it had one."""
        self.wait()
        if self._running.error:
            # A traceback on the original would keep this transfer from ever being garbage.
            raise copy.copy(self._running.error)

    def __await__(self) -> Generator[Any, None, None]:
        return self._end().__await__()

    async def _end(self) -> None:
        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()
            # A loop has one reader for each descriptor, and several tasks may be waiting.
            descriptor = os.dup(self.fileno())
            loop.add_reader(descriptor, ended.set)
            try:
                await ended.wait()
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
        self.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.result()
        else:
            self.cancel()
            self.wait()
