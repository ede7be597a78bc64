"""PyTorch's own CUDA allocator: where it takes its memory, and how much."""

import collections
import contextlib
import functools
import os
import resource
from collections.abc import Iterator

import torch

import gpupool
from gpupool._allocator import Allocator
from gpupool._arguments import unsigned
from gpupool.torch._devices import cuda_ordinal


# Each is kept for ever, since PyTorch frees segments through it even after the pool has gone.
@functools.cache
def _pluggable(alloc_symbol: str) -> torch.cuda.memory.CUDAPluggableAllocator:
    return torch.cuda.memory.CUDAPluggableAllocator(
        Allocator.library, alloc_symbol, Allocator.free_symbol
    )


def mem_pool(lease: gpupool.Lease) -> torch.cuda.MemPool:
    """A pool for torch.cuda.use_mem_pool, whose segments are mapped allocations of the lease.

    Pass its `device` to use_mem_pool too, which otherwise covers only the current GPU.

    Each segment keeps a descriptor open, so this raises the process's soft limit on those to its
    hard one. Once the lease is closed the pool gets no new segment, and those that it has stay.
    """
    properties = lease.device.properties()
    ordinal = cuda_ordinal(properties)
    if ordinal is None:
        raise gpupool.NotMappableError(
            f"the lease is on {properties.name} {properties.uuid}, which is not a GPU that "
            "PyTorch sees"
        )
    # A trial allocation shows a missing socket or permission now. PyTorch would report that later,
    # as a lack of memory. A device that is full now may have room by then.
    with contextlib.suppress(gpupool.OutOfMemoryError, gpupool.QuotaExceededError):
        lease.alloc(1, mapped=True, label="torch segment").close()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    allocator = Allocator(lease)
    with torch.cuda.device(ordinal):
        pool = torch.cuda.MemPool(_pluggable(allocator.alloc_symbol).allocator())
    pool._gpupool_allocator = allocator
    pool.device = torch.device("cuda", ordinal)
    return pool


def _parents() -> dict[str, set[int]]:
    """The ids in GPUPOOL_LEASES, by server."""
    parents = collections.defaultdict(set)
    for entry in filter(str.strip, os.environ.get("GPUPOOL_LEASES", "").split(",")):
        number, _, server = (part.strip() for part in entry.partition("@"))
        if not (number.isascii() and number.isdigit() and server):
            raise gpupool.InvalidArgumentError(f"GPUPOOL_LEASES: {entry!r} is not ID@ADDRESS")
        parents[server].add(int(number))
    return parents


def _reservations(server: str, ids: set[int]) -> Iterator[tuple[gpupool.DeviceProperties, int]]:
    missing = set(ids)
    with gpupool.connect(server) as client:
        for found in client.servers():
            if found.error:
                raise found.error
            for info in found.devices:
                for lease in gpupool.Device(client, info.device).leases():
                    if lease.id in missing:
                        missing.remove(lease.id)
                        yield info.properties, lease.reserve_bytes
    if missing:
        raise gpupool.LeaseLostError(f"GPUPOOL_LEASES: lease {min(missing)} on {server} has ended")


def limit_to_reservation(*, spare_bytes: int = 0) -> dict[int, int]:
    """Caps PyTorch's allocator, on each GPU, at what `gpupool run` has reserved there.

    `spare_bytes` of each reservation is left for what PyTorch does not count, such as the CUDA
    context. Returns the caps in bytes, by CUDA ordinal: none if GPUPOOL_LEASES is not set.
    """
    spare = unsigned("spare_bytes", spare_bytes)
    reserved: collections.Counter[int] = collections.Counter()
    for server, ids in _parents().items():
        for properties, size in _reservations(server, ids):
            if size == 0:
                continue
            ordinal = cuda_ordinal(properties)
            if ordinal is not None:
                reserved[ordinal] += size
    if reserved and spare >= min(reserved.values()):
        raise gpupool.InvalidArgumentError(
            f"spare_bytes leaves nothing of a reservation of {min(reserved.values())} bytes"
        )
    caps = {ordinal: size - spare for ordinal, size in sorted(reserved.items())}
    for ordinal, cap in caps.items():
        total = torch.cuda.get_device_properties(ordinal).total_memory
        torch.cuda.set_per_process_memory_fraction(min(cap / total, 1.0), ordinal)
    return caps
