"""The pages of SGLang's host pools: where their bytes are, and what decides those bytes."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

Pieces: TypeAlias = list[ctypes.Array[ctypes.c_char] | bytearray]

# What pools say of the form of a page. Each kind has some of these, and none depends on its size.
PAGE_FORM = (
    "layout", "storage_format_tag", "page_size", "storage_page_span", "size_per_token", "dtype",
    "start_layer", "end_layer", "layer_num", "head_num", "head_group_num", "head_dim", "v_head_dim",
    "kv_cache_dim", "conv_state_shapes", "temporal_state_shape", "temporal_dtype",
)  # fmt: skip
# The arguments that decide which model is served, under whatever name.
MODEL_ARGUMENTS = (
    "model_path", "revision", "json_model_override_args", "dtype", "quantization",
    "quantization_param_path", "kv_cache_dtype",
)  # fmt: skip


def _is_same_on_all_ranks(config: Any, name: str, pool: Any) -> bool:
    """As with MLA. SGLang then writes it from one rank, and reads it on all."""
    is_split_by_heads = name in ("draft", "draft_swa") and hasattr(pool, "head_num")
    return bool(config.is_rank_replicated) and name != "mamba" and not is_split_by_heads


def scope_of(config: Any, model: Any, name: str, pool: Any) -> dict[str, object]:
    """All that decides a page's bytes, except for its tokens, which SGLang's key stands for."""
    tp_rank = None if _is_same_on_all_ranks(config, name, pool) else config.tp_rank
    return {
        # SGLang ends it with the type of the KV cache.
        "model": config.model_name,
        "arguments": [getattr(model, argument) for argument in MODEL_ARGUMENTS],
        "tp": (tp_rank, config.tp_size),
        "pp": (config.pp_rank, config.pp_size),
        "cp": (config.attn_cp_rank, config.attn_cp_size),
        "dcp": (config.dcp_rank, config.dcp_size),
        "pool": (name, type(pool).__name__),
        **{field: getattr(pool, field, None) for field in PAGE_FORM},
    }


@functools.cache
def _array_type(size: int) -> type[ctypes.Array[ctypes.c_char]]:
    """Kept, since ctypes is slow to make a type."""
    return ctypes.c_char * size


def _flatten(numbers: list[Any]) -> Iterator[int]:
    """Some pools group the pieces of a page."""
    for entry in numbers:
        yield from entry if isinstance(entry, list | tuple) else [entry]


def pieces_of_pages(pool: Any, indices: Any, page_count: int) -> list[Pieces]:
    """For each page, buffers over the pool's own memory."""
    if page_count == 0:
        return []
    addresses, sizes = pool.get_page_buffer_meta(indices) or ([], [])
    pieces = zip(_flatten(addresses), _flatten(sizes), strict=True)
    buffers: Pieces = [_array_type(size).from_address(start) for start, size in pieces if size]
    if not buffers:
        # A pool without bytes still asks which of its pages were stored, and no value is empty.
        return [[bytearray(1)] for _ in range(page_count)]
    step = len(buffers) // page_count
    return [buffers[start : start + step] for start in range(0, len(buffers), step)]
