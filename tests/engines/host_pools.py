"""SGLang's own host pools, on the CPU, over small stand-ins for a GPU's buffers."""

import torch
from sglang.srt.mem_cache import device_pool_info as infos
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

LAYERS, TOKENS, PAGE = 3, 64, 4
CPU = torch.device("cpu")
SIZES = {"host_to_device_ratio": 2, "host_size": 0, "pin_memory": False}
SPANS = {"device_capacity_tokens": TOKENS, "start_layer": 0, "end_layer": LAYERS}


def per_layer(*shape, dtype):
    tensors = tuple(torch.zeros(TOKENS, *shape, dtype=dtype) for _ in range(LAYERS))
    return tensors, torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)


def mha_pool(layout, dtype=torch.bfloat16, page=PAGE, heads=2, width=16):
    k, k_addresses = per_layer(heads, width, dtype=dtype)
    v, v_addresses = per_layer(heads, width, dtype=dtype)
    buffers = infos.KVBuffers(
        k=k, v=v, k_data_ptrs=k_addresses, v_data_ptrs=v_addresses, layout=infos.KVBufferLayout.NHD
    )
    info = infos.MHABufferInfo(
        buffers=buffers, page_size=page, head_num=heads, head_dim=width, v_head_dim=width,
        dtype=dtype, device=CPU,
    )  # fmt: skip
    return MHATokenToKVPoolHost(info, page_size=page, layout=layout, **SIZES, **SPANS)


def mla_pool(layout, dtype=torch.bfloat16):
    latent, rope = 48, 16
    buffers, addresses = per_layer(1, latent + rope, dtype=dtype)
    if layout.endswith("kv_split"):
        k, v = (
            torch.zeros(LAYERS, TOKENS // PAGE, PAGE, 1, n, dtype=dtype) for n in (latent, rope)
        )
        buffers = infos.MLASplitBuffers(
            k=k, v=v, index_k=None, index_scales=None, index_layer_indices=(),
            k_width=latent, v_width=rope, index_width=0,
        )  # fmt: skip
    info = infos.MLABufferInfo(
        buffers=buffers, data_ptrs=addresses, layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS, page_size=PAGE, kv_lora_rank=latent, qk_rope_head_dim=rope,
        kv_cache_dim=latent + rope, dtype=dtype, device=CPU,
    )  # fmt: skip
    return MLATokenToKVPoolHost(
        info, page_size=PAGE, layout=layout, target_layer_num=LAYERS, **SIZES, **SPANS
    )


def mamba_pool():
    info = infos.MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 4, 16),
        conv=(torch.zeros(LAYERS, 8, 3, 32, dtype=torch.bfloat16),),
    )
    return MambaPoolHost(info, device_capacity=8, layout="page_first", **SIZES)


def tensors_of(pool):
    return pool.get_hybrid_pool_buffer()


def filled(pool, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors_of(pool):
        tensor.view(torch.uint8).random_(256, generator=generator)
    return pool


def pages_of(pool):
    """The bytes of every page, found by indexing tensors and not by the pool's addresses."""

    def parts(page):
        if pool.layout.endswith("kv_split"):
            axis = 1 if pool.layout.startswith("layer_first") else 0
            return [tensor.select(axis, page) for tensor in tensors_of(pool)]
        return [pool.get_data_page(page * pool.page_size)]

    return [
        b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in parts(page))
        for page in range(pool.size // pool.page_size)
    ]


def indices_of(pool, pages):
    return torch.tensor(
        [page * pool.page_size + i for page in pages for i in range(pool.page_size)]
    )
