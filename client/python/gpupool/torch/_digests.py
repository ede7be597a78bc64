"""Digests, by which workers find out whether they have the same values."""

import ctypes
import hashlib
from typing import Any

import torch

from gpupool._arrays import borrow
from gpupool.torch._tensors import bytes_of

DIGEST_LENGTH = 32


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:DIGEST_LENGTH]


def digest_bytes(tensor: torch.Tensor) -> str:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    with borrow(dense, to_fill=False) as (address, size):
        data = (ctypes.c_char * size).from_address(address)
        return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def digest_storage(storage: torch.UntypedStorage) -> str | None:
    if storage.device.type == "meta":
        return None
    return digest_bytes(bytes_of(storage))


def first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """The first key that has different values, or that only one of them has."""
    if ours == theirs:
        return None
    return next(name for name in [*ours, *theirs] if ours.get(name) != theirs.get(name))
