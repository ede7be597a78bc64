"""Asynchronous, scattered copies."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from gpupool import _abi
from gpupool._arrays import Array, borrow
from gpupool._background import Background
from gpupool._buffer import BufferBase
from gpupool._errors import InvalidArgumentError
from gpupool._native import Handle
from gpupool._resource import Resource

Piece: TypeAlias = "tuple[BufferBase, Array] | tuple[BufferBase, Array, int]"


class Transfer(Background[None]):
    """A copy under way, from `Client.write_async` or `Client.read_async`. It can be awaited.

    It keeps its buffers and arrays alive until one of its methods finds that it has ended. If it
    becomes garbage before that, its finalizer waits for the end.
    """

    def __init__(self, client: Resource, pieces: Iterable[Piece], writes: bool) -> None:
        super().__init__()
        try:
            listed = self._list_pieces(client, pieces, writes)
            function = _abi.gpupool_write_async if writes else _abi.gpupool_read_async
            self._start(function, client, (_abi.gpupool_piece * len(listed))(*listed), len(listed))
        except BaseException:
            self._running.finish()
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

    def _outcome(self) -> None:
        return None
