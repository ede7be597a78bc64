"""What a buffer does with its bytes: it copies them, and exports them to other libraries."""

from collections.abc import Iterator
from typing import Any

from gpupool import _abi, _native
from gpupool._abi import HEAPS, Heap
from gpupool._arguments import unsigned
from gpupool._arrays import Array, borrow
from gpupool._calls import call
from gpupool._errors import InvalidArgumentError, OutOfRangeError
from gpupool._native import Handle
from gpupool._options import sized
from gpupool._resource import Resource
from gpupool._typing import Self

# Python sees Ctrl-C only between calls, so a long copy is made of pieces.
PIECE_BYTES = 32 << 20
DLPACK_CPU, DLPACK_CUDA = 1, 2
NOT_MAPPED = "the buffer is not mapped: allocate, hold or open it with mapped=True"


def _pieces(size: int) -> Iterator[tuple[int, int]]:
    """The offset and the size of each."""
    return ((at, min(PIECE_BYTES, size - at)) for at in range(0, size, PIECE_BYTES))


class BufferBase(Resource, _native.Exporter):
    """All of a Buffer that does not depend on its lease."""

    size_bytes: int
    allocation_id: int
    """What another client passes to `Lease.hold`. 0 for an empty allocation."""
    heap: Heap

    def __init__(
        self, handle: Handle, parent: Resource, client: Resource, size: int | None
    ) -> None:
        super().__init__(handle, parent)
        self._client = client
        # For consumers that never say when they finish. It lasts until this object is garbage.
        self._lifelong_pin: Handle | None = None
        info = self._info()
        self.size_bytes = info.size_bytes if size is None else size
        self.allocation_id = info.allocation_id
        self.heap = HEAPS[info.heap] if info.heap else "device"
        self._base: int = info.base or 0
        self._offset = handle.address - self._base
        self._is_whole = 0 < self.size_bytes == info.size_bytes

    def __len__(self) -> int:
        return self.size_bytes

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

    def write(self, data: Array, offset: int = 0) -> None:
        """Copies bytes, or any contiguous array or CPU tensor, into it."""
        with self._pin() as pin, borrow(data, to_fill=False) as (source, size_bytes):
            target = pin.address + self._check_range(offset, size_bytes)
            for at, size in _pieces(size_bytes):
                call(_abi.gpupool_write, self._client, target + at, source + at, size)

    def read(self, size_bytes: int | None = None, offset: int = 0) -> bytes:
        """Copies bytes out of it; by default, all from the offset on."""
        data = bytearray(self._size_to_read(offset, size_bytes))
        self.read_into(data, offset)
        return bytes(data)

    def read_into(self, target: Array, offset: int = 0) -> None:
        """Fills a bytearray, or any contiguous array or CPU tensor, from it."""
        with self._pin() as pin, borrow(target, to_fill=True) as (address, size_bytes):
            source = pin.address + self._check_range(offset, size_bytes)
            for at, size in _pieces(size_bytes):
                call(_abi.gpupool_read, self._client, address + at, source + at, size)

    def fill(self, value: int) -> None:
        """Sets every byte."""
        byte = unsigned("the value", value, bits=8)
        with self._pin() as pin:
            for at, size in _pieces(self.size_bytes):
                call(_abi.gpupool_fill, self._client, pin.address + at, byte, size)

    def copy_from(self, source: Self, offset: int = 0) -> None:
        """Copies all of another buffer of the same client, on any of its servers, into it."""
        if source._client is not self._client:
            raise InvalidArgumentError("the two buffers belong to different clients")
        with self._pin() as pin, source._pin() as source_pin:
            start = self._check_range(offset, source.size_bytes)
            # The server sees one piece at a time, and so could miss that the ranges overlap.
            distance = abs(self._offset + start - source._offset)
            if source.allocation_id == self.allocation_id and distance < source.size_bytes:
                raise InvalidArgumentError("the source and the target overlap")
            for at, size in _pieces(source.size_bytes):
                target = pin.address + start + at
                call(_abi.gpupool_copy, self._client, target, source_pin.address + at, size)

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
        # Libraries probe for this with hasattr, which catches only an AttributeError.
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
            # PyTorch refuses an array that says it is read-only, so a sealed one does not.
            "data": (address, False),
            "strides": None,
            "stream": None,
        }

    def _export(self, is_memoryview: bool) -> tuple[Handle, int, int, bool]:
        """For native/buffer_protocol.c: a pin, the address, the size, and if it is read-only."""
        info = self._info()
        device, address = self._locate(info)
        if device[0] != DLPACK_CPU:
            raise BufferError("the CPU cannot reach a GPU's memory; use read() or DLPack")
        if not is_memoryview:
            # Some, such as numpy.ndarray(buffer=...), release the view and keep only this object.
            self._lifelong_pin = self._pin()
        return self._pin(), address, self.size_bytes, bool(info.sealed)

    def _locate(self, info: Any) -> tuple[tuple[int, int], int]:
        """Its DLPack device, and its address there.

        Pinned memory is given as the CPU's, since every consumer knows that device.
        """
        if info.host_address or not self._base:
            return (DLPACK_CPU, 0), (info.host_address or 0) + self._offset
        if not info.gpu_address:
            raise BufferError(NOT_MAPPED)
        return (DLPACK_CUDA, info.cuda_ordinal), info.gpu_address + self._offset

    def _info(self) -> Any:
        info = sized(_abi.gpupool_pointer_info)
        with self._pin() as pin:
            if pin.address:
                call(_abi.gpupool_get_pointer_info, self._client, pin.address, info)
        return info

    def _size_to_read(self, offset: int, size: int | None) -> int:
        if size is None:
            return self.size_bytes - self._check_range(offset, 0)
        self._check_range(offset, size)
        return size

    def _check_range(self, offset: int, size: int) -> int:
        """Returns the offset if the range fits, so that a bad copy fails before it starts."""
        start = unsigned("offset", offset)
        if start + unsigned("size_bytes", size) > self.size_bytes:
            raise OutOfRangeError(
                f"{size} bytes at offset {start} do not fit in a buffer of {self.size_bytes}"
            )
        return start
