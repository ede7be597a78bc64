"""Leased GPU memory on any number of servers.

    with gpupool.connect() as client, client.device().lease() as lease:
        buffer = lease.alloc(1 << 20)
        buffer.write(b"hello")

Sizes are in bytes and times in seconds. PyTorch's helpers are in gpupool.torch.
"""

from gpupool import _abi
from gpupool._abi import Heap, OpenMode, Status, Transport
from gpupool._cache import Cache, CacheBatch
from gpupool._errors import (
    DeadlineExceededError,
    Error,
    ForkedError,
    InvalidArgumentError,
    LeaseLostError,
    NotFoundError,
    NotMappableError,
    OutOfMemoryError,
    OutOfRangeError,
    PermissionDeniedError,
    QuotaExceededError,
    SealedError,
    UnauthenticatedError,
    UnavailableError,
)
from gpupool._objects import Buffer, Client, Device, Lease, Name, connect
from gpupool._records import (
    AllocationInfo,
    CalStatus,
    ClearInfo,
    DeviceInfo,
    DeviceProperties,
    DrainInfo,
    EventInfo,
    ExtendedStats,
    FitInfo,
    HealthInfo,
    HeapStats,
    HolderInfo,
    LayoutInfo,
    LeaseInfo,
    MappingInfo,
    MemoryStats,
    NameInfo,
    NamespaceInfo,
    ProcessInfo,
    RevocationInfo,
    ServerInfo,
    TenantInfo,
    UnheldNameInfo,
)
from gpupool._resource import free_garbage
from gpupool._transfer import Transfer

__all__ = [
    "AllocationInfo",
    "Buffer",
    "Cache",
    "CacheBatch",
    "CalStatus",
    "ClearInfo",
    "Client",
    "DeadlineExceededError",
    "Device",
    "DeviceInfo",
    "DeviceProperties",
    "DrainInfo",
    "Error",
    "EventInfo",
    "ExtendedStats",
    "FitInfo",
    "ForkedError",
    "HealthInfo",
    "Heap",
    "HeapStats",
    "HolderInfo",
    "InvalidArgumentError",
    "LayoutInfo",
    "Lease",
    "LeaseInfo",
    "LeaseLostError",
    "MappingInfo",
    "MemoryStats",
    "Name",
    "NameInfo",
    "NamespaceInfo",
    "NotFoundError",
    "NotMappableError",
    "OpenMode",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ProcessInfo",
    "QuotaExceededError",
    "RevocationInfo",
    "SealedError",
    "ServerInfo",
    "Status",
    "TenantInfo",
    "Transfer",
    "Transport",
    "UnauthenticatedError",
    "UnavailableError",
    "UnheldNameInfo",
    "connect",
    "free_garbage",
]
__version__: str = _abi.gpupool_version().decode()
