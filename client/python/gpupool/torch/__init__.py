"""PyTorch on leased memory."""

from gpupool.torch._memory import limit_to_reservation, mem_pool
from gpupool.torch._shared import shared_module

__all__ = ["limit_to_reservation", "mem_pool", "shared_module"]
