"""What the library reports. Each field has its name, its place and its meaning from gpupool.h."""

import ctypes
from dataclasses import dataclass
from typing import Annotated

from gpupool._layout import (
    I32,
    I64,
    U32,
    U64,
    Double,
    Failure,
    Flag32,
    Flag64,
    HeapName,
    Ids,
    Labels,
    Limit,
    Size,
    Text,
    array_of,
    characters,
    enumeration,
    pointer_to,
)


@dataclass(frozen=True)
class DeviceProperties:
    """What a device is. Figures that only a GPU has are 0 on the host device."""

    server: Annotated[str, characters(320)]
    uuid: Annotated[str, characters(64)]
    name: Annotated[str, characters(256)]
    driver_version: Annotated[str, characters(96)]
    backend_runtime_version: Annotated[str, characters(32)]
    unavailable_reason: Annotated[str, characters(512)]
    shared_memory_per_block_bytes: U64
    total_memory_bytes: U64
    index: U32
    kind: Annotated[str, enumeration(ctypes.c_int32, ["cpu", "cuda"])]
    sm_count: I32
    compute_capability_major: I32
    compute_capability_minor: I32
    warp_size: I32
    max_threads_per_block: I32
    has_tensor_cores: Flag32
    supports_fp16: Flag32
    supports_bf16: Flag32
    supports_fp8_e4m3: Flag32
    prefix_continuation_bit_exact: Flag32


@dataclass(frozen=True)
class MemoryStats:
    """One snapshot of the device heap, for all of the device's clients together."""

    sampled_at_ns: I64
    device_free_bytes: U64
    device_total_bytes: U64
    active_bytes: U64
    requested_bytes: U64
    reserved_bytes: U64
    cached_bytes: U64
    peak_active_bytes: U64
    peak_reserved_bytes: U64
    num_allocs: U64
    num_frees: U64
    num_oom: U64
    wrapped_bytes: U64
    wrapped_allocs: U64
    available_bytes: U64
    largest_block_bytes: U64
    extents_created: U64
    pool_hits: U64
    pool_misses: U64
    host_to_device_transfers: U64
    device_to_host_transfers: U64
    total_transferred_bytes: U64
    transfer_nanoseconds: U64
    bar1_free_bytes: U64
    live_leases: U64
    leases_granted: U64
    leases_expired: U64
    orphaned_bytes: U64
    largest_mappable_bytes: U64
    promised_bytes: U64
    reservable_bytes: U64
    num_quota_refusals: U64
    allowance_bytes: U64


@dataclass(frozen=True)
class HeapStats:
    """The same figures for one heap. One that the device lacks has all zero."""

    heap: HeapName
    total_bytes: U64
    active_bytes: U64
    requested_bytes: U64
    reserved_bytes: U64
    cached_bytes: U64
    peak_active_bytes: U64
    peak_reserved_bytes: U64
    num_allocs: U64
    num_frees: U64
    num_oom: U64
    available_bytes: U64
    largest_block_bytes: U64
    extents_created: U64
    pool_hits: U64
    pool_misses: U64
    orphaned_bytes: U64
    largest_mappable_bytes: U64


@dataclass(frozen=True)
class ExtendedStats:
    """A snapshot as DotCompute's CudaMemoryStatisticsExtended."""

    TotalMemoryBytes: U64
    UsedMemoryBytes: U64
    PeakMemoryUsageBytes: U64
    AvailableMemoryBytes: U64
    PooledMemoryBytes: U64
    PinnedMemoryBytes: U64
    UnifiedMemoryBytes: U64
    AllocationCount: U64
    DeallocationCount: U64
    PoolHits: U64
    PoolMisses: U64
    HostToDeviceTransfers: U64
    DeviceToHostTransfers: U64
    TotalTransferredBytes: U64
    PoolEfficiency: Double
    MemoryFragmentation: Double
    AverageBandwidth: Double
    LastUpdate: Annotated[str, characters(32)]


@dataclass(frozen=True)
class CalStatus:
    """A snapshot as AMD CAL's CALdevicestatus, in whole MiB."""

    _size_type = ctypes.c_uint32

    availLocalRAM: U32
    availUncachedRemoteRAM: U32
    availCachedRemoteRAM: U32
    availVisibleHeap: U32
    availInvisibleHeap: U32
    availDirectHeap: U32
    availCoherentHeap: U32
    availRemoteSharedHeap: U32
    availCachedRemoteSharedHeap: U32
    largestBlockVisibleHeap: U32
    largestBlockInvisibleHeap: U32
    largestBlockRemoteHeap: U32
    largestBlockCachedRemoteHeap: U32
    largestBlockDirectHeap: U32
    largestBlockCoherentHeap: U32
    largestBlockRemoteSharedHeap: U32
    largestBlockCachedRemoteSharedHeap: U32


@dataclass(frozen=True)
class HolderInfo:
    """A lease, and what it holds of one heap."""

    lease_id: U64
    active_bytes: U64
    labels: Labels
    tenant: Text


@dataclass(frozen=True)
class TenantInfo:
    """One tenant on one device. Without a quota, `quota_bytes` is None."""

    tenant: Text
    used_bytes: U64
    quota_bytes: Limit
    live_leases: U64
    num_quota_refusals: U64


@dataclass(frozen=True)
class DeviceInfo:
    """All that a server says of one device. `device` is its ordinal."""

    device: Size
    properties: Annotated[DeviceProperties, pointer_to(DeviceProperties)]
    stats: Annotated[MemoryStats, pointer_to(MemoryStats)]
    extended: Annotated[ExtendedStats, pointer_to(ExtendedStats)]
    cal: Annotated[CalStatus, pointer_to(CalStatus)]
    heaps: Annotated[tuple[HeapStats, ...], array_of(HeapStats)]
    holders: Annotated[tuple[HolderInfo, ...], array_of(HolderInfo)]
    tenants: Annotated[tuple[TenantInfo, ...], array_of(TenantInfo)]


@dataclass(frozen=True)
class ServerInfo:
    """One server. If it gave no list, `error` says why and the rest is empty."""

    server: Text
    error: Failure
    node_name: Text
    server_version: Text
    instance_id: U64
    devices: Annotated[tuple[DeviceInfo, ...], array_of(DeviceInfo)]
    local: Flag64
    tenant: Text
    role: Annotated[str, enumeration(ctypes.c_uint64, ("observer", "user", "admin"))]


@dataclass(frozen=True)
class HealthInfo:
    """Whether a server takes new work, and whether only a restart will cure it."""

    server: Text
    error: Failure
    ready: Flag32
    live: Flag32


@dataclass(frozen=True)
class LeaseInfo:
    """A lease, as its server sees it."""

    id: U64
    ttl_ms: U64
    expires_in_ms: U64
    created_at_ns: I64
    labels: Labels
    active_bytes: U64
    requested_bytes: U64
    allocation_count: U64
    tenant: Text
    reserve_bytes: U64
    drawn_bytes: U64
    external: Flag64
    limit_bytes: U64
    parent_lease_id: U64


@dataclass(frozen=True)
class MappingInfo:
    """A process's mapping, known by the lease through which it was made."""

    allocation_id: U64
    active_bytes: U64
    lease_id: U64
    labels: Labels


@dataclass(frozen=True)
class RevocationInfo:
    """What a revoked lease and its children held, and what they still map."""

    held_bytes: U64
    mapped_bytes: U64
    mapping_count: U64
    mappings: Annotated[tuple[MappingInfo, ...], array_of(MappingInfo)]


@dataclass(frozen=True)
class AllocationInfo:
    """An allocation, with its holders and up to 8 of its mappings."""

    id: U64
    size_bytes: U64
    active_bytes: U64
    alignment: U64
    label: Text
    lease_ids: Ids
    heap: HeapName
    element_type: Text
    element_size: U64
    tenant: Text
    name: Text
    mappable: Flag32
    wrapped: Flag32
    sealed: Flag32
    orphaned: Flag32
    mapping_count: U64
    mappings: Annotated[tuple[MappingInfo, ...], array_of(MappingInfo)]


@dataclass(frozen=True)
class NameInfo:
    """A name. `expires_in_ms` is None unless it is lingering."""

    id: U64
    name: Text
    tenant: Text
    sealed: Flag32
    keep: Flag32
    writer_lease_id: U64
    labels: Labels
    created_at_ns: I64
    size_bytes: U64
    active_bytes: U64
    allocation_count: U64
    metadata_bytes: U64
    holder_count: U64
    linger_ms: U64
    expires_in_ms: Limit


@dataclass(frozen=True)
class LayoutInfo:
    """An extent of physical memory, whose `allocation_id` is 0, or a block on extents."""

    offset: U64
    size_bytes: U64
    allocation_id: U64
    lease_id: U64
    label: Text


@dataclass(frozen=True)
class EventInfo:
    """A refusal or a lost lease."""

    id: U64
    time_ns: I64
    kind: Annotated[str, enumeration(ctypes.c_uint64, ["refused", "lease_lost"])]
    reason: Text
    message: Text
    lease_id: U64
    labels: Labels
    size_bytes: U64
    heap: HeapName
    holders: Annotated[tuple[HolderInfo, ...], array_of(HolderInfo)]
    tenant: Text


@dataclass(frozen=True)
class FitInfo:
    """A device with room, or with `device` None a server that gave no answer."""

    server: Annotated[ServerInfo, pointer_to(ServerInfo)]
    device: Annotated[DeviceInfo | None, pointer_to(DeviceInfo)]
    room_bytes: U64
