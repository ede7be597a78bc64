"""PyTorch on leased memory.

`shared_module` and `shared_pretrained` keep one copy of a model's weights for all of a host's
workers. `mem_pool` and `limit_to_reservation` tie PyTorch's own CUDA allocator to a lease.
"""

from gpupool.torch._cuda_allocator import limit_to_reservation, mem_pool
from gpupool.torch._shared_module import shared_module
from gpupool.torch._shared_pretrained import shared_pretrained

__all__ = ["limit_to_reservation", "mem_pool", "shared_module", "shared_pretrained"]
