"""PyTorch's own CUDA allocator: where it takes its memory, and how much."""

import collections
import contextlib
import functools
import resource

import torch

import gpupool
from gpupool._allocator import Allocator
from gpupool._arguments import unsigned
from gpupool.torch._devices import cuda_ordinal
from gpupool.torch._job import reservations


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


def limit_to_reservation(*, spare_bytes: int = 0) -> dict[int, int]:
    """Caps PyTorch's allocator, on each GPU, at what `gpupool run` or a claim has reserved.

    `spare_bytes` of each reservation is left for what PyTorch does not count, such as the CUDA
    context. Returns the caps in bytes, by CUDA ordinal: none if nothing is reserved.
    """
    spare = unsigned("spare_bytes", spare_bytes)
    reserved: collections.Counter[int] = collections.Counter()
    for properties, size in reservations():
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
