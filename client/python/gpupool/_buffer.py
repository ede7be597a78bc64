"""Leased memory: copies to and from it, and loans of it to other libraries."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gpupool import _abi, _native
from gpupool._arguments import HEAPS, Heap, unsigned
from gpupool._calls import Resource, call
from gpupool._errors import InvalidArgumentError, OutOfRangeError
from gpupool._native import Handle

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

    from gpupool._lease import Lease

# Python sees Ctrl-C only between calls, so a long copy is made of pieces.
PIECE_BYTES = 32 << 20
DLPACK_CPU, DLPACK_CUDA = 1, 2
NOT_MAPPED = "the buffer is not mapped: allocate, hold or open it with mapped=True"


def _pieces(size: int) -> Iterator[tuple[int, int]]:
    return ((at, min(PIECE_BYTES, size - at)) for at in range(0, size, PIECE_BYTES))


def address_of(view: memoryview) -> int:
    if not view.c_contiguous:
        raise InvalidArgumentError("the bytes must be contiguous, in C order")
    return _native.address_of(view)


class Buffer(Resource, _native.Exporter):
    """An allocation or a slice of one, as an array of bytes. It keeps its lease alive.

    If it is mapped it exports DLPack; __cuda_array_interface__ where a GPU reaches it; and the
    buffer protocol where the CPU does.
    """

    lease: "Lease"
    size_bytes: int
    allocation_id: int
    """What another client passes to `Lease.hold`. 0 for an empty allocation."""
    heap: Heap

    def __init__(self, handle: Handle, parent: "Lease | Buffer", size: int | None = None) -> None:
        super().__init__(handle, parent)
        self.lease = parent.lease if isinstance(parent, Buffer) else parent
        self._lifelong_pin: Handle | None = None
        info = self._info()
        self.size_bytes = info.size_bytes if size is None else size
        self.allocation_id = info.allocation_id
        self.heap = HEAPS[max(info.heap, 1) - 1]
        self._base: int = info.base or 0
        self._offset = handle.address - self._base
        self._is_whole = 0 < self.size_bytes == info.size_bytes

    def __repr__(self) -> str:
        closed = ", closed" * self.closed
        return f"<gpupool.Buffer {self.size_bytes} bytes of {self.allocation_id}{closed}>"

    def __len__(self) -> int:
        return self.size_bytes

    def __getitem__(self, span: slice) -> "Buffer":
        """A part of the same memory."""
        if not isinstance(span, slice) or span.step not in (None, 1):
            raise TypeError("a buffer takes only slices without a step; read() gives its bytes")
        start, stop, _ = span.indices(self.size_bytes)
        size = max(stop - start, 0)
        with self._pin() as pin:
            # One past the end is no address of the block, and an empty slice may lie anywhere.
            return Buffer(Handle(_native.PART, pin.address + (size and start), pin), self, size)

    @property
    def mapped(self) -> bool:
        info = self._info()
        return bool(info.host_address or info.gpu_address)

    @property
    def sealed(self) -> bool:
        return bool(self._info().sealed)

    @property
    def address(self) -> int:
        """Its pointer in the C library. If it is mapped, that is the memory until it is closed."""
        with self._pin() as pin:
            return pin.address

    def write(self, data: "ReadableBuffer", offset: int = 0) -> None:
        """Copies bytes, or any contiguous array, into it."""
        with self._pin() as pin, memoryview(data) as view:
            target, source = pin.address + self._check(offset, view.nbytes), address_of(view)
            for at, size in _pieces(view.nbytes):
                self._call("write", target + at, source + at, size)

    def read(self, size_bytes: int | None = None, offset: int = 0) -> bytes:
        """Copies bytes out of it; by default, all from the offset on."""
        data = bytearray(self._size(offset, size_bytes))
        self.read_into(data, offset)
        return bytes(data)

    def read_into(self, target: "WriteableBuffer", offset: int = 0) -> None:
        """Fills a bytearray, or any contiguous array, from it."""
        with self._pin() as pin, memoryview(target) as view:
            if view.readonly:
                raise TypeError("cannot read into read-only memory")
            source, address = pin.address + self._check(offset, view.nbytes), address_of(view)
            for at, size in _pieces(view.nbytes):
                self._call("read", address + at, source + at, size)

    def fill(self, value: int) -> None:
        """Sets every byte."""
        byte = unsigned("the value", value, bits=8)
        with self._pin() as pin:
            for at, size in _pieces(self.size_bytes):
                self._call("fill", pin.address + at, byte, size)

    def copy_from(self, source: "Buffer", offset: int = 0) -> None:
        """Copies all of another buffer of the same client, on any of its servers, into it."""
        if source.lease.device.client is not self.lease.device.client:
            raise InvalidArgumentError("the two buffers belong to different clients")
        with self._pin() as pin, source._pin() as source_pin:
            start = self._check(offset, source.size_bytes)
            # Pieces of ranges that overlap need not, so the server would not notice.
            distance = abs(self._offset + start - source._offset)
            if source.allocation_id == self.allocation_id and distance < source.size_bytes:
                raise InvalidArgumentError("the source and the target overlap")
            for at, size in _pieces(source.size_bytes):
                self._call("copy", pin.address + start + at, source_pin.address + at, size)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._locate(self._info())[0]

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # Every copy has arrived when its call returns, so no stream has anything to wait for.
        info = self._info()
        device, address = self._locate(info)
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("a buffer is exported only in place; copy the result instead")
        versioned = max_version is not None and max_version[0] >= 1
        with self._pin() as pin:
            size, sealed = self.size_bytes, bool(info.sealed)
            return _native.export_dlpack(pin, address, size, device, sealed, versioned)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Libraries probe for this with hasattr, which only an AttributeError gets through.
        if self.closed:
            raise AttributeError("the buffer is closed")
        info = self._info()
        if not info.gpu_address:
            raise AttributeError("no GPU reaches the buffer" if info.host_address else NOT_MAPPED)
        self._lifelong_pin = self._pin()
        address = info.gpu_address + self._offset if self.size_bytes else 0
        return {
            "version": 3,
            "shape": (self.size_bytes,),
            "typestr": "|u1",
            "data": (address, bool(info.sealed)),
            "strides": None,
            "stream": None,
        }

    def _lend(self, is_memoryview: bool) -> tuple[Handle, int, int, bool]:
        """For the buffer protocol: a pin, the address, the size, and whether it is read-only."""
        info = self._info()
        device, address = self._locate(info)
        if device[0] != DLPACK_CPU:
            raise BufferError("the CPU cannot reach a GPU's memory; use read() or DLPack")
        if not is_memoryview:
            # Some, such as numpy.ndarray(buffer=...), release the view and keep only this object.
            self._lifelong_pin = self._pin()
        return self._pin(), address, self.size_bytes, bool(info.sealed)

    def _locate(self, info: Any) -> tuple[tuple[int, int], int]:
        """Its DLPack device, and its address there. Pinned memory is the CPU's, which all know."""
        if info.host_address or not self._base:
            return (DLPACK_CPU, 0), (info.host_address or 0) + self._offset
        if not info.gpu_address:
            raise BufferError(NOT_MAPPED)
        return (DLPACK_CUDA, info.cuda_ordinal), info.gpu_address + self._offset

    def _info(self) -> Any:
        info = _abi.sized(_abi.PointerInfo)
        with self._pin() as pin:
            if pin.address:
                self._call("get_pointer_info", pin.address, info)
        return info.contents

    def _call(self, name: str, *arguments: object) -> None:
        call(name, self.lease.device.client, *arguments)

    def _size(self, offset: int, size: int | None) -> int:
        if size is None:
            return self.size_bytes - self._check(offset, 0)
        self._check(offset, size)
        return size

    def _check(self, offset: int, size: int) -> int:
        """The offset, if the range fits. So a copy that does not fails before its first piece."""
        start = unsigned("offset", offset)
        if start + unsigned("size_bytes", size) > self.size_bytes:
            raise OutOfRangeError(
                f"{size} bytes at offset {start} do not fit in a buffer of {self.size_bytes}"
            )
        return start
