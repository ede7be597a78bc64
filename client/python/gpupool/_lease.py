"""Leases, and the names that they open."""

import contextlib
import ctypes
import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, Self

from gpupool import _abi, _native
from gpupool._arguments import (
    HEAPS,
    OPEN_MODES,
    Heap,
    OpenMode,
    choice,
    milliseconds,
    optional_text,
    positive,
    text,
    unsigned,
)
from gpupool._buffer import Buffer
from gpupool._calls import WAIT_SLICE_MS, Resource, WeakMembers, call, create
from gpupool._errors import DeadlineExceededError, Error, InvalidArgumentError
from gpupool._native import Handle

if TYPE_CHECKING:
    from gpupool._device import Device


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


def _alloc_options(label: str | None, heap: Heap, **more: object) -> Any:
    number = choice("heap", heap, HEAPS)
    return _abi.sized(_abi.AllocOptions, label=optional_text("label", label), heap=number, **more)


class Lease(Resource):
    """The right to hold memory on one device, from `Device.lease` or `Client.reserve`."""

    id: int
    device: "Device"

    def __init__(self, handle: Handle, device: "Device", parent: "Lease | None" = None) -> None:
        super().__init__(handle, device.client)
        self.id = _abi.function("lease_id")(handle.address)
        self.device = device
        self._writing: set[bytes] = set()
        self._child_leases: WeakMembers[Lease] = WeakMembers()
        self._parent_lease = parent
        if parent is not None:
            parent._child_leases.add(self)

    def __repr__(self) -> str:
        return (
            f"<gpupool.Lease {self.id} on device {self.device.ordinal}{', closed' * self.closed}>"
        )

    def close(self) -> None:
        """Closes its buffers and its child leases, and releases it.

        While a tensor or a memoryview uses its mapped memory, that memory and the lease stay.
        """
        for child in self._child_leases.alive():
            child.close()
        # If the lease does stay, a name's waiters must not wait for it.
        for name in self._writing.copy():
            self._give_up(name)
        super().close()

    def check(self) -> None:
        """Raises LeaseLostError once the server has said that it ended. It makes no call."""
        call("lease_check", self)

    def alloc(
        self,
        size_bytes: int,
        *,
        mapped: bool = False,
        mappable: bool = False,
        heap: Heap = "device",
        label: str | None = None,
        alignment: int | None = None,
        element_type: str | None = None,
        element_size: int | None = None,
    ) -> Buffer:
        """Allocates zeroed memory.

        If it is `mapped`, this process can compute on it. If it is `mappable` or `mapped`, any
        holder on the server's host can map it, and it takes whole granules.
        """
        (buffer,) = self.alloc_many(
            [size_bytes], mapped=mapped, mappable=mappable, heap=heap, label=label,
            alignment=alignment, element_type=element_type, element_size=element_size,
        )  # fmt: skip
        return buffer

    def alloc_many(
        self,
        sizes: Iterable[int],
        *,
        mapped: bool = False,
        mappable: bool = False,
        heap: Heap = "device",
        label: str | None = None,
        alignment: int | None = None,
        element_type: str | None = None,
        element_size: int | None = None,
    ) -> list[Buffer]:
        """Allocates up to 4,096 buffers in one call: all or none."""
        options = _alloc_options(
            label,
            heap,
            mapped=bool(mapped),
            mappable=bool(mappable),
            alignment=positive("alignment", alignment),
            element_type=optional_text("element_type", element_type),
            element_size=positive("element_size", element_size),
        )
        checked = [unsigned("a size in bytes", size) for size in sizes]
        count = len(checked)
        array = (ctypes.c_size_t * count)(*checked)
        handles = create(_native.BLOCK, "alloc_many", self, array, count, options, count=count)
        return [Buffer(handle, self) for handle in handles]

    def hold(self, allocation_id: int, *, mapped: bool = False) -> Buffer:
        """Becomes one more holder of an allocation that the tenant has on this device."""
        options = _abi.sized(_abi.HoldOptions, mapped=bool(mapped))
        target = unsigned("allocation_id", allocation_id)
        return Buffer(create(_native.BLOCK, "hold", self, target, options)[0], self)

    def wrap(
        self,
        descriptor: int | HasDescriptor,
        size_bytes: int,
        *,
        heap: Heap = "device",
        label: str | None = None,
    ) -> Buffer:
        """Adopts the caller's own memory, so that other clients can hold, read and write it.

        The descriptor is a memfd that is sealed against shrinking or, on a GPU's device heap, one
        from cuMemExportToShareableHandle. The caller may close it afterwards.
        """
        number = descriptor.fileno() if hasattr(descriptor, "fileno") else descriptor
        arguments = unsigned("the descriptor", number, bits=31), unsigned("size_bytes", size_bytes)
        (handle,) = create(_native.BLOCK, "wrap", self, *arguments, _alloc_options(label, heap))
        return Buffer(handle, self)

    def open_name(
        self,
        name: str,
        mode: OpenMode = "fail",
        *,
        mapped: bool = False,
        timeout: float | None = None,
    ) -> "Name":
        """Holds the buffers that a sealed name publishes.

        If it is not sealed, "fail" raises NotFoundError and "wait" waits until it is. "create"
        makes this lease its writer if it has none, and otherwise waits; so threads that race for a
        name need a lease each. Without a `timeout`, a wait has no end.
        """
        key, number = text("the name", name), choice("mode", mode, OPEN_MODES)
        patience = milliseconds("timeout", timeout) / 1000 or math.inf
        deadline = time.monotonic() + patience
        options = _abi.sized(
            _abi.OpenOptions, mode=number, mapped=bool(mapped), wait_ms=WAIT_SLICE_MS
        )
        while True:
            try:
                return self._open_once(name, key, options)
            except DeadlineExceededError as error:
                # A server that hangs gives the same status, with another message.
                if "the wait is over" not in str(error):
                    self._give_up_unless_writing(key)
                    raise
                if time.monotonic() >= deadline:
                    message = f"the name {name!r} was not sealed within {timeout} s"
                    raise DeadlineExceededError(message) from None
            except KeyboardInterrupt:
                self._give_up_unless_writing(key)
                raise

    def _open_once(self, name: str, key: bytes, options: Any) -> "Name":
        out = ctypes.POINTER(_abi.Contents)()
        with self._pin() as pin:
            try:
                call("name_open", pin, key, options, ctypes.byref(out))
            finally:
                # Ctrl-C is raised once the call has returned, perhaps with success.
                if out:
                    found = out.contents
                    is_writer = bool(found.writer)
                    metadata = ctypes.string_at(found.metadata, found.metadata_size)
                    pointers = found.pointers[: found.count]
                    buffers = [Buffer(Handle(_native.BLOCK, at, pin), self) for at in pointers]
                    _abi.function("contents_free")(out)
        if is_writer:
            self._writing.add(key)
        return Name(self, name, is_writer, buffers, metadata)

    def _give_up_unless_writing(self, key: bytes) -> None:
        """An open that was cut short may have made this lease the writer unawares."""
        if key not in self._writing:
            self._give_up(key)

    def _give_up(self, key: bytes) -> None:
        self._writing.discard(key)
        # Whatever keeps the server from hearing this also ends the lease, which is as good.
        with contextlib.suppress(Error, ValueError):
            call("name_abandon", self, key)


class Name:
    """An opened name: either its read-only buffers and metadata, or the turn to write them."""

    name: str
    writer: bool
    """The caller is to allocate, write and seal."""
    buffers: list[Buffer]
    metadata: bytes

    def __init__(
        self, lease: Lease, name: str, writer: bool, buffers: list[Buffer], metadata: bytes
    ) -> None:
        self.name, self.writer, self.buffers, self.metadata = name, writer, buffers, metadata
        self._lease = lease
        self._key = text("the name", name)

    def __repr__(self) -> str:
        state = "being written" if self.writer else f"{len(self.buffers)} buffers"
        return f"<gpupool.Name {self.name!r}, {state}>"

    def seal(
        self,
        buffers: Iterable[Buffer],
        metadata: bytes = b"",
        *,
        linger: float | None = None,
        keep: bool = False,
    ) -> None:
        """Publishes up to 4,096 whole buffers of the lease, which become read-only.

        The name stays for `linger` (1 h) after its last holder has gone, or with `keep` until it is
        deleted. Afterwards, a write through an older tensor or memoryview is a memory fault.
        """
        published, data = list(buffers), bytes(memoryview(metadata))
        if not all(buffer._is_whole for buffer in published):
            raise InvalidArgumentError("a name publishes whole buffers, not slices or empty ones")
        options = _abi.sized(
            _abi.SealOptions,
            metadata=data,
            metadata_size=len(data),
            linger_ms=milliseconds("linger", linger),
            keep=bool(keep),
        )
        with contextlib.ExitStack() as pins:
            addresses = [pins.enter_context(buffer._pin()).address for buffer in published]
            array = (ctypes.c_void_p * len(addresses))(*addresses)
            call("name_seal", self._lease, self._key, array, len(addresses), options)
        self._lease._writing.discard(self._key)
        self.writer, self.buffers, self.metadata = False, published, data

    def close(self) -> None:
        """Closes its buffers. A writer that has not sealed gives up, so a waiter takes over."""
        if self.writer:
            self.writer = False
            self._lease._give_up(self._key)
        for buffer in self.buffers:
            buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
