"""The objects that a program works with: Client, Device, Lease, Buffer and Name.

They are in one module because each names the others: a device makes leases, and a lease has its
device. The work that needs only one of them is done by the modules that this one imports.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Generator, Iterable, Mapping
from typing import Protocol, TypeAlias

from gpupool import _abi, _native
from gpupool._abi import HEAPS, TRANSPORTS, Heap, OpenMode, Transport
from gpupool._arguments import Path, choice, milliseconds, optional_text, positive, text, unsigned
from gpupool._arrays import Array
from gpupool._buffer import BufferBase
from gpupool._cache import Cache
from gpupool._calls import WAIT_STEP_MS, Function, R, call, create, get_record, list_records
from gpupool._errors import DeadlineExceededError, InvalidArgumentError
from gpupool._names import NameCalls
from gpupool._namespaces import sum_namespaces
from gpupool._native import Handle
from gpupool._options import alloc_options, fit_options, lease_options, sized
from gpupool._records import (
    AllocationInfo,
    CalStatus,
    ClearInfo,
    DeviceProperties,
    DrainInfo,
    EventInfo,
    ExtendedStats,
    FitInfo,
    HealthInfo,
    HeapStats,
    LayoutInfo,
    LeaseInfo,
    MemoryStats,
    NameInfo,
    NamespaceInfo,
    RevocationInfo,
    ServerInfo,
)
from gpupool._resource import Resource, WeakMembers
from gpupool._transfer import Transfer
from gpupool._typing import Self

Piece: TypeAlias = "tuple[Buffer, Array] | tuple[Buffer, Array, int]"


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class Watch(Resource):
    """A stream of statistics."""


def connect(
    servers: Path | Iterable[str] | None = None,
    *,
    timeout: float | None = None,
    token: str | None = None,
    token_file: Path | None = None,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    tls_server_name: str | None = None,
    insecure: bool = False,
) -> Client:
    """Makes a client for unix:PATH, HOST:PORT and dns:NAME:PORT, listed or joined by commas.

    What is left out comes from GPUPOOL_SERVERS, GPUPOOL_TOKEN and so on. Servers are first
    contacted when a call needs them, so this fails only on bad settings.
    """
    if servers is not None and not isinstance(servers, str | os.PathLike):
        servers = ",".join(servers)
    options = sized(
        _abi.gpupool_options,
        timeout_ms=milliseconds("timeout", timeout),
        token=optional_text("token", token),
        token_file=optional_text("token_file", token_file),
        tls_ca=optional_text("tls_ca", tls_ca),
        tls_cert=optional_text("tls_cert", tls_cert),
        tls_key=optional_text("tls_key", tls_key),
        tls_server_name=optional_text("tls_server_name", tls_server_name),
        insecure=bool(insecure),
    )
    out = ctypes.c_void_p()
    call(_abi.gpupool_connect, optional_text("servers", servers), options, ctypes.byref(out))
    return Client(Handle(_native.CLIENT, out.value or 0), None)


class Client(Resource):
    """Connections to any number of servers, from `connect`. Any thread may use it."""

    def devices(self) -> list[Device]:
        """Every server's devices. A server that cannot be reached has one unavailable device."""
        count = ctypes.c_size_t()
        call(_abi.gpupool_device_count, self, ctypes.byref(count))
        return [Device(self, ordinal) for ordinal in range(count.value)]

    def device(self, which: int | str = 0) -> Device:
        """The device with this ordinal, which is its place in `devices`, or with this UUID."""
        if isinstance(which, str):
            ordinal = ctypes.c_size_t()
            call(_abi.gpupool_device_find, self, text("the device", which), ctypes.byref(ordinal))
            return Device(self, ordinal.value)
        device = Device(self, unsigned("the device", which))
        # This makes a wrong ordinal fail here, as a wrong UUID does.
        device.properties()
        return device

    def servers(self) -> list[ServerInfo]:
        """Asks all servers at once for their devices, statistics and biggest holders."""
        return list_records(ServerInfo, _abi.gpupool_list_servers, self)

    def health(self) -> list[HealthInfo]:
        """Asks all servers at once whether they take new work."""
        return list_records(HealthInfo, _abi.gpupool_list_health, self)

    def write_async(self, pieces: Iterable[Piece]) -> Transfer:
        """Starts to copy each (buffer, data) or (buffer, data, offset), as `Buffer.write` would."""
        return Transfer(self, pieces, writes=True)

    def read_async(self, pieces: Iterable[Piece]) -> Transfer:
        """Starts to fill each (buffer, target) or (buffer, target, offset), like `read_into`."""
        return Transfer(self, pieces, writes=False)

    def cache(self, name: str) -> Cache:
        """That namespace of the tenant's cache, over all of the servers. It calls none of them."""
        return Cache(self, name)

    def fits(
        self,
        size_bytes: int,
        *,
        count: int = 1,
        same_host: bool = False,
        local: bool = False,
        compute_capability: tuple[int, int] | None = None,
        needs_bf16: bool = False,
        needs_fp8: bool = False,
        name: str | None = None,
        tenant: str | None = None,
    ) -> list[FitInfo]:
        """The devices with that much room, tightest first, then servers that gave no answer."""
        options = fit_options(
            compute_capability, name, tenant, count,
            same_host=same_host, local=local, needs_bf16=needs_bf16, needs_fp8=needs_fp8,
        )  # fmt: skip
        size = unsigned("size_bytes", size_bytes)
        return list_records(FitInfo, _abi.gpupool_list_fits, self, size, options)

    def reserve(
        self,
        size_bytes: int,
        *,
        count: int = 1,
        same_host: bool = False,
        local: bool = False,
        compute_capability: tuple[int, int] | None = None,
        needs_bf16: bool = False,
        needs_fp8: bool = False,
        name: str | None = None,
        tenant: str | None = None,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
        external: bool = False,
        limit_bytes: int | None = None,
    ) -> list[Lease]:
        """Reserves that much on each of the `count` tightest devices: all or none."""
        options = fit_options(
            compute_capability, name, tenant, count,
            same_host=same_host, local=local, needs_bf16=needs_bf16, needs_fp8=needs_fp8,
        )  # fmt: skip
        size = unsigned("size_bytes", size_bytes)
        terms = lease_options(ttl, labels, external, limit_bytes, tenant)
        handles = create(
            _native.LEASE, _abi.gpupool_reserve, self, size, options, terms, count=count
        )
        ordinal_of = _abi.gpupool_lease_device
        return [Lease(handle, Device(self, ordinal_of(handle.address))) for handle in handles]

    def caches(self) -> list[NamespaceInfo]:
        """The namespaces that have entries, summed over all devices. Every server must answer."""
        return sum_namespaces(self)

    def clear_cache(self, name: str, tenant: str | None = None) -> list[ClearInfo]:
        """Deletes a namespace's entries on every server, and fails unless each confirms that."""
        arguments = text("the namespace", name), optional_text("tenant", tenant)
        return list_records(ClearInfo, _abi.gpupool_namespace_clear, self, *arguments)


@dataclasses.dataclass(frozen=True)
class Device:
    """A GPU, or a server's host memory. The ordinal is private to the client, and never changes."""

    client: Client = dataclasses.field(repr=False)
    ordinal: int

    def lease(
        self,
        *,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
        reserve_bytes: int = 0,
        external: bool = False,
        limit_bytes: int | None = None,
        parent: Lease | int | None = None,
        tenant: str | None = None,
        key: str | None = None,
        token: str | None = None,
    ) -> Lease:
        """Takes a lease, which is renewed in the background until it is closed.

        `reserve_bytes` is kept free for it and its children; with `external`, for a program that
        allocates through CUDA itself. `limit_bytes` caps what they hold. A lease with a `parent`,
        given as a lease or an id, draws on that one's reservation and ends with it. An admin may
        name the `tenant` whose lease it is, and a `token` with which others can use its
        reservation alone. One with a `key` lasts until `end()` or its TTL, even once it is closed,
        and the same call adopts it again.
        """
        reserve_bytes = unsigned("reserve_bytes", reserve_bytes)
        if isinstance(parent, Lease):
            parent_lease, parent_id = parent, parent.id
        else:
            parent_lease, parent_id = None, positive("parent", parent)
        options = lease_options(
            ttl, labels, external, limit_bytes, tenant,
            reserve_bytes=reserve_bytes, parent_lease_id=parent_id,
            key=optional_text("key", key), token=optional_text("token", token),
        )  # fmt: skip
        with contextlib.ExitStack() as pins:
            parent_pin = None
            if parent_lease is not None:
                parent_pin = pins.enter_context(parent_lease._pin())
            (handle,) = create(
                _native.LEASE, _abi.gpupool_lease_acquire, self.client, self.ordinal, options,
                parent_lease=parent_pin,
            )  # fmt: skip
        return Lease(handle, self, parent_lease)

    def properties(self) -> DeviceProperties:
        return self._get(DeviceProperties, _abi.gpupool_get_device_properties)

    def transport(self) -> Transport:
        """How frequent calls and copies would reach its server now. It connects if it has to."""
        number = ctypes.c_int32()
        call(_abi.gpupool_get_transport, self.client, self.ordinal, ctypes.byref(number))
        return TRANSPORTS[number.value]

    def stats(self) -> MemoryStats:
        return self._get(MemoryStats, _abi.gpupool_get_memory_stats)

    def heap_stats(self, heap: Heap) -> HeapStats:
        number = choice("heap", heap, HEAPS)
        return self._get(HeapStats, _abi.gpupool_get_heap_stats, number)

    def extended_stats(self) -> ExtendedStats:
        return self._get(ExtendedStats, _abi.gpupool_get_extended_stats)

    def cal_status(self) -> CalStatus:
        return self._get(CalStatus, _abi.gpupool_get_cal_status)

    def watch(self, min_interval: float | None = None) -> Generator[MemoryStats, None, None]:
        """The statistics now, and then the latest after each change, for as long as it is read."""
        interval = milliseconds("min_interval", min_interval)
        (handle,) = create(
            _native.WATCH, _abi.gpupool_watch_open, self.client, self.ordinal, interval
        )
        with Watch(handle, self.client) as watch:
            # The first answer is due at once, so a timeout on it is an error.
            yield get_record(MemoryStats, _abi.gpupool_watch_next, watch, 0)
            while True:
                try:
                    stats = get_record(MemoryStats, _abi.gpupool_watch_next, watch, WAIT_STEP_MS)
                except DeadlineExceededError:
                    continue
                yield stats

    def leases(self) -> list[LeaseInfo]:
        """The tenant's leases. Here and in the other lists, an admin gets every tenant's."""
        return self._list(LeaseInfo, _abi.gpupool_list_leases)

    def allocations(self, lease_id: int | None = None) -> list[AllocationInfo]:
        only = positive("lease_id", lease_id)
        return self._list(AllocationInfo, _abi.gpupool_list_allocations, only)

    def names(self, name: str | None = None) -> list[NameInfo]:
        """All of them, or just those that are spelled `name`, which is quick among any number."""
        if name is None:
            return self._list(NameInfo, _abi.gpupool_list_names)
        return self._list(NameInfo, _abi.gpupool_name_lookup, text("name", name))

    def layout(self, heap: Heap = "device") -> list[LayoutInfo]:
        """A heap's extents and blocks, in address order."""
        number = choice("heap", heap, HEAPS)
        return self._list(LayoutInfo, _abi.gpupool_list_layout, number)

    def events(self) -> list[EventInfo]:
        """Recent refusals, lost leases and evictions, oldest first."""
        return self._list(EventInfo, _abi.gpupool_list_events)

    def delete_name(self, name: str, *, tenant: str | None = None, unused: bool = False) -> None:
        """Like unlink: holders keep their memory. An admin may name another tenant.

        With `unused`, a name that is being written, held or mapped stays, and the call fails.
        """
        owner = optional_text("tenant", tenant)
        function = _abi.gpupool_name_delete_unused if unused else _abi.gpupool_name_delete
        call(function, self.client, self.ordinal, text("the name", name), owner)

    def revoke(self, lease_id: int) -> RevocationInfo:
        """For an admin: ends any lease on this device's server."""
        target = unsigned("lease_id", lease_id)
        return self._list(RevocationInfo, _abi.gpupool_lease_revoke, target)[0]

    def trim(self) -> int:
        """Has the daemon give back its cached memory, apart from the cache's. Returns the bytes."""
        released = ctypes.c_uint64()
        call(_abi.gpupool_trim, self.client, self.ordinal, ctypes.byref(released))
        return released.value

    def reset_peak_stats(self) -> None:
        call(_abi.gpupool_reset_peak_stats, self.client, self.ordinal)

    def drain(self, duration: float | None = None, *, force: bool = False) -> DrainInfo:
        """For an admin: has this device's whole server take no new memory for `duration` seconds.

        The daemon empties its vault and stops if this call finds it with nothing but evictable
        names, or with `force`. To wait for that, call again before the time is up. Without a
        duration it looks once more, and ends the drain.
        """
        duration_ms = milliseconds("duration", duration)
        return self._get(DrainInfo, _abi.gpupool_drain, duration_ms, bool(force))

    def _get(self, record: type[R], function: Function, *arguments: object) -> R:
        return get_record(record, function, self.client, self.ordinal, *arguments)

    def _list(self, record: type[R], function: Function, *arguments: object) -> list[R]:
        return list_records(record, function, self.client, self.ordinal, *arguments)


class Lease(Resource):
    """The right to hold memory on one device, from `Device.lease` or `Client.reserve`."""

    id: int
    device: Device

    def __init__(self, handle: Handle, device: Device, parent: Lease | None = None) -> None:
        super().__init__(handle, device.client)
        self.id = _abi.gpupool_lease_id(handle.address)
        self.device = device
        self._name_calls = NameCalls()
        self._child_leases: WeakMembers[Lease] = WeakMembers()
        self._parent_lease = parent
        if parent is not None:
            parent._child_leases.add(self)

    def __repr__(self) -> str:
        closed = ", closed" if self.closed else ""
        return f"<gpupool.Lease {self.id} on device {self.device.ordinal}{closed}>"

    def close(self) -> None:
        """Closes its buffers and its child leases, and releases it unless it has a key.

        While a tensor or a memoryview uses its mapped memory, that memory and the lease stay.
        """
        for child in self._child_leases.alive():
            child.close()
        # A view may keep the lease alive, and those who wait for its names must not wait for that.
        self._name_calls.abandon_all(self)
        super().close()

    def check(self) -> None:
        """Raises LeaseLostError once the server has said that it ended. It makes no call."""
        call(_abi.gpupool_lease_check, self)

    def report_usage(self, measured_bytes: int) -> int:
        """Tells the server what the program of this external reservation has taken through CUDA.

        That stands for 10 s. It returns how far the lease is beyond its reservation.
        """
        overrun = ctypes.c_uint64()
        measured_bytes = unsigned("measured_bytes", measured_bytes)
        call(_abi.gpupool_lease_report_usage, self, measured_bytes, ctypes.byref(overrun))
        return overrun.value

    def end(self) -> None:
        """Gives the lease back now, even if a tensor or a memoryview uses its memory.

        The lease is then lost, and its mapped memory stays valid.
        """
        call(_abi.gpupool_lease_end, self)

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
        options = alloc_options(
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
        handles = create(
            _native.BLOCK, _abi.gpupool_alloc_many, self, array, count, options, count=count
        )
        return [Buffer(handle, self) for handle in handles]

    def hold(self, allocation_id: int, *, mapped: bool = False) -> Buffer:
        """Becomes one more holder of an allocation that the tenant has on this device."""
        options = sized(_abi.gpupool_hold_options, mapped=bool(mapped))
        target = unsigned("allocation_id", allocation_id)
        return Buffer(create(_native.BLOCK, _abi.gpupool_hold, self, target, options)[0], self)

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
        (handle,) = create(
            _native.BLOCK, _abi.gpupool_wrap, self, *arguments, alloc_options(label, heap)
        )
        return Buffer(handle, self)

    def open_name(
        self,
        name: str,
        mode: OpenMode = "fail",
        *,
        mapped: bool = False,
        timeout: float | None = None,
    ) -> Name:
        """Holds the buffers that a sealed name publishes.

        If it is not sealed, "fail" raises NotFoundError and "wait" waits until it is. "create"
        makes this lease its writer if it has none, and otherwise waits; so threads that race for a
        name need a lease each. Without a `timeout`, a wait has no end.
        """
        contents = self._name_calls.open(self, name, mode, mapped, timeout)
        buffers = [Buffer(block, self) for block in contents.blocks]
        return Name(self, name, contents.is_writer, buffers, contents.metadata)


class Buffer(BufferBase):
    """An allocation or a slice of one, as an array of bytes. It keeps its lease alive.

    If it is mapped it exports DLPack; __cuda_array_interface__ where a GPU reaches it; and the
    buffer protocol where the CPU does.
    """

    lease: Lease

    def __init__(self, handle: Handle, parent: Lease | Buffer, size: int | None = None) -> None:
        self.lease = parent.lease if isinstance(parent, Buffer) else parent
        super().__init__(handle, parent, self.lease.device.client, size)

    def __repr__(self) -> str:
        closed = ", closed" if self.closed else ""
        return f"<gpupool.Buffer {self.size_bytes} bytes of {self.allocation_id}{closed}>"

    def __getitem__(self, span: slice) -> Buffer:
        """A buffer for a range of the same memory."""
        if not isinstance(span, slice) or span.step not in (None, 1):
            raise TypeError("a buffer takes only slices without a step; read() gives its bytes")
        start, stop, _ = span.indices(self.size_bytes)
        size = max(stop - start, 0)
        if size == 0:
            # An empty slice may start at the buffer's end, which is not an address of the block.
            start = 0
        with self._pin() as pin:
            return Buffer(Handle(_native.RANGE, pin.address + start, pin), self, size)


class Name:
    """An opened name: either its read-only buffers and metadata, or the right to write them."""

    name: str
    writer: bool
    """Whether the caller is to allocate the buffers, write them and seal the name."""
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
        evictable: bool = False,
    ) -> None:
        """Publishes up to 4,096 whole buffers of the lease, which become read-only.

        The name stays for `linger` (1 h) after its last holder has gone, or with `keep` until it is
        deleted. An `evictable` one that nobody holds also goes when its room is needed.
        Afterwards, a write through an older tensor or memoryview is a memory fault.
        """
        published, data = list(buffers), bytes(memoryview(metadata))
        if not all(buffer._is_whole for buffer in published):
            raise InvalidArgumentError("a name publishes whole buffers, not slices or empty ones")
        options = sized(
            _abi.gpupool_seal_options,
            metadata=ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p),
            metadata_size=len(data),
            linger_ms=milliseconds("linger", linger),
            keep=bool(keep),
            evictable=bool(evictable),
        )
        self._lease._name_calls.seal(self._lease, self._key, published, options)
        self.writer, self.buffers, self.metadata = False, published, data

    def close(self) -> None:
        """Closes its buffers. A writer that has not sealed gives up, so a waiter takes over."""
        if self.writer:
            self.writer = False
            self._lease._name_calls.abandon(self._lease, self._key)
        for buffer in self.buffers:
            buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
