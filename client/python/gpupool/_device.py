"""One device of a client."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING

from gpupool import _native
from gpupool._arguments import (
    HEAPS,
    Heap,
    choice,
    lease_options,
    milliseconds,
    optional_text,
    positive,
    text,
    unsigned,
)
from gpupool._calls import WAIT_SLICE_MS, Resource, call, collect, create, fetch
from gpupool._errors import DeadlineExceededError
from gpupool._lease import Lease
from gpupool._records import (
    AllocationInfo,
    CalStatus,
    DeviceProperties,
    EventInfo,
    ExtendedStats,
    HeapStats,
    LayoutInfo,
    LeaseInfo,
    MemoryStats,
    NameInfo,
    RevocationInfo,
)

if TYPE_CHECKING:
    from gpupool._client import Client


class Watch(Resource):
    """A stream of statistics."""


@dataclasses.dataclass(frozen=True)
class Device:
    """A GPU, or a server's host memory. The ordinal is private to the client, and never changes."""

    client: "Client" = dataclasses.field(repr=False)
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
    ) -> Lease:
        """Takes a lease, which is renewed in the background until it is closed.

        `reserve_bytes` is kept free for it and its children; with `external`, for a program that
        allocates through CUDA itself. `limit_bytes` caps what they hold. A lease with a `parent`,
        given as a lease or an id, draws on that one's reservation and ends with it. An admin may
        name the `tenant` whose lease it is.
        """
        options = lease_options(
            ttl, labels, external, limit_bytes, tenant,
            reserve_bytes=unsigned("reserve_bytes", reserve_bytes),
            parent_lease_id=parent.id if isinstance(parent, Lease) else positive("parent", parent),
        )  # fmt: skip
        known_parent = parent if isinstance(parent, Lease) else None
        with known_parent._pin() if known_parent else contextlib.nullcontext() as needed:
            (handle,) = create(
                _native.LEASE, "lease_acquire", self.client, self.ordinal, options, needed=needed
            )
        return Lease(handle, self, known_parent)

    def properties(self) -> DeviceProperties:
        return fetch(DeviceProperties, "get_device_properties", self.client, self.ordinal)

    def stats(self) -> MemoryStats:
        return fetch(MemoryStats, "get_memory_stats", self.client, self.ordinal)

    def heap_stats(self, heap: Heap) -> HeapStats:
        number = choice("heap", heap, HEAPS)
        return fetch(HeapStats, "get_heap_stats", self.client, self.ordinal, number)

    def extended_stats(self) -> ExtendedStats:
        return fetch(ExtendedStats, "get_extended_stats", self.client, self.ordinal)

    def cal_status(self) -> CalStatus:
        return fetch(CalStatus, "get_cal_status", self.client, self.ordinal)

    def watch(self, min_interval: float | None = None) -> Generator[MemoryStats, None, None]:
        """The statistics now, and then the latest after each change, for as long as it is read."""
        interval = milliseconds("min_interval", min_interval)
        (handle,) = create(_native.WATCH, "watch_open", self.client, self.ordinal, interval)
        with Watch(handle, self.client) as watch:
            # The first answer is due at once, so there a timeout is a fault.
            yield fetch(MemoryStats, "watch_next", watch, 0)
            while True:
                try:
                    stats = fetch(MemoryStats, "watch_next", watch, WAIT_SLICE_MS)
                except DeadlineExceededError:
                    continue
                yield stats

    def leases(self) -> list[LeaseInfo]:
        """The tenant's leases. Here and in the other lists, an admin gets every tenant's."""
        return collect(LeaseInfo, "list_leases", self.client, self.ordinal)

    def allocations(self, lease_id: int | None = None) -> list[AllocationInfo]:
        only = positive("lease_id", lease_id)
        return collect(AllocationInfo, "list_allocations", self.client, self.ordinal, only)

    def names(self) -> list[NameInfo]:
        return collect(NameInfo, "list_names", self.client, self.ordinal)

    def layout(self, heap: Heap = "device") -> list[LayoutInfo]:
        """A heap's extents and blocks, in address order."""
        number = choice("heap", heap, HEAPS)
        return collect(LayoutInfo, "list_layout", self.client, self.ordinal, number)

    def events(self) -> list[EventInfo]:
        """Recent refusals and lost leases, oldest first."""
        return collect(EventInfo, "list_events", self.client, self.ordinal)

    def delete_name(self, name: str, *, tenant: str | None = None) -> None:
        """Like unlink: holders keep their memory. An admin may name another tenant."""
        owner = optional_text("tenant", tenant)
        call("name_delete", self.client, self.ordinal, text("the name", name), owner)

    def revoke(self, lease_id: int) -> RevocationInfo:
        """For an admin: ends any lease on this device's server."""
        target = unsigned("lease_id", lease_id)
        return collect(RevocationInfo, "lease_revoke", self.client, self.ordinal, target)[0]

    def trim(self) -> int:
        """Has the daemon give the driver back all the cache that it can. Returns the bytes."""
        released = ctypes.c_uint64()
        call("trim", self.client, self.ordinal, ctypes.byref(released))
        return released.value

    def reset_peak_stats(self) -> None:
        call("reset_peak_stats", self.client, self.ordinal)
