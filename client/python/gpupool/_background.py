"""Work that the library does in the background: what a Transfer and a CacheBatch share."""

import abc
import asyncio
import contextlib
import copy
import ctypes
import os
import select
import threading
import weakref
from collections.abc import Generator
from typing import Any, Generic, TypeVar

from gpupool import _abi
from gpupool._calls import Function, call
from gpupool._errors import Error
from gpupool._resource import Resource
from gpupool._results import take_error
from gpupool._typing import Self

T = TypeVar("T")


class _Running:
    """The library's transfer, and all that it may touch until it has ended."""

    def __init__(self) -> None:
        self.address = ctypes.c_void_p()
        self.kept = contextlib.ExitStack()
        self.descriptor: int | None = None
        self.error: Error | None = None

    def finish(self) -> None:
        address, self.address = self.address, ctypes.c_void_p()
        try:
            error = _abi.gpupool_transfer_finish(address)
        finally:
            _unfinished.discard(self)
        if error:
            self.error = take_error(error)
        self.kept.close()

    def discard(self) -> None:
        self.finish()
        if self.descriptor is not None:
            os.close(self.descriptor)


# Ctrl-C can end a finalizer before it has waited. What the library may still touch then stays.
_unfinished: set[_Running] = set()


class Background(abc.ABC, Generic[T]):
    """If it becomes garbage before its end, its finalizer waits for that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = _Running()
        weakref.finalize(self, self._running.discard)

    def _start(self, function: Function, client: Resource, *arguments: object) -> None:
        """Calls a function whose last argument receives a gpupool_transfer."""
        pin = self._running.kept.enter_context(client._pin())
        _unfinished.add(self._running)
        call(function, pin, *arguments, ctypes.byref(self._running.address))

    @abc.abstractmethod
    def _outcome(self) -> T:
        """What it gives, once it has succeeded."""

    def done(self) -> bool:
        with self._lock:
            running = self._running
            if running.address and _abi.gpupool_transfer_wait(running.address, 0):
                running.finish()
            return not running.address

    def fileno(self) -> int:
        """For select or an event loop: it is readable once it has ended."""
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

    def result(self) -> T:
        """Waits for its end, and raises its error if it had one."""
        self.wait()
        if self._running.error:
            # A traceback on the original would keep this object from ever being garbage.
            raise copy.copy(self._running.error)
        with self._lock:
            return self._outcome()

    def __await__(self) -> Generator[Any, None, T]:
        return self._end().__await__()

    async def _end(self) -> T:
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
        return self.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.result()
        else:
            self.cancel()
            self.wait()
