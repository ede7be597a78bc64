"""A module without its weights, and where each of its tensors lies in one buffer."""

import dataclasses
import json
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpupool import Buffer, InvalidArgumentError

ALIGNMENT = 256
FORMAT = "gpupool.torch.shared_module 1"


def _like(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """The same view of another storage, with the same class and attributes."""
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    twin = torch.Tensor._make_subclass(type(tensor), view, tensor.requires_grad)
    twin.__dict__.update(tensor.__dict__)
    return twin


def _is_plain(tensor: torch.Tensor) -> bool:
    return bool(
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


class _Hollowing(threading.local):
    """While a thread builds a module, moves each parameter to the meta device as it is registered.

    Buffers are left to be computed, since no checkpoint has the non-persistent ones.
    """

    memory: tuple[Any, Any] | None = None

    def __call__(self, module: object, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if self.memory is None or not _is_plain(tensor) or tensor.is_meta:
            return None
        # So that what is registered twice, or shares a storage, still does.
        tensors, storages = self.memory
        if (storage := tensor.untyped_storage()) not in storages:
            storages[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
        if tensor not in tensors:
            tensors[tensor] = _like(tensor, storages[storage])
        return tensors[tensor]


# Registered once: a hook that came and went would upset other threads as they ran the hooks.
_hollowing = _Hollowing()
torch.nn.modules.module.register_module_parameter_registration_hook(_hollowing)


def build_hollow(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    outer = _hollowing.memory
    _hollowing.memory = WeakIdKeyDictionary(), weakref.WeakKeyDictionary()
    try:
        with torch.device("cpu"):
            module = build()
    finally:
        _hollowing.memory = outer
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"build() must return a torch.nn.Module, not {type(module).__name__}")
    return module


def tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


@dataclasses.dataclass
class Region:
    """One storage, and the tensors that view it."""

    offset: int
    storage: torch.UntypedStorage
    tensors: dict[str, torch.Tensor]


class Skeleton:
    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.size_bytes = 0
        regions: dict[torch.UntypedStorage, Region] = {}
        for name, tensor in tensors_of(module):
            if not _is_plain(tensor):
                raise InvalidArgumentError(f"{name} cannot be shared: it is not a dense tensor")
            if (storage := tensor.untyped_storage()) not in regions:
                regions[storage] = Region(self.size_bytes, storage, {})
                self.size_bytes += -(-storage.nbytes() // ALIGNMENT) * ALIGNMENT
            regions[storage].tensors[name] = tensor
        self.regions = list(regions.values())

    def _describe(self) -> dict[str, list[Any]]:
        return {
            name: [
                str(tensor.dtype),
                list(tensor.shape),
                list(tensor.stride()),
                region.offset + tensor.storage_offset() * tensor.element_size(),
            ]
            for region in self.regions
            for name, tensor in region.tensors.items()
        }

    def metadata(self) -> bytes:
        """Compressed, since a model of many experts has more names than a name's 2 MiB holds."""
        return zlib.compress(json.dumps({"format": FORMAT, "tensors": self._describe()}).encode())

    def difference_from(self, metadata: bytes) -> str | None:
        try:
            sealed = json.loads(zlib.decompress(metadata))
        except (zlib.error, ValueError):
            sealed = None
        if not isinstance(sealed, dict) or sealed.get("format") != FORMAT:
            return "it was not written by this version of shared_module"
        ours, theirs = self._describe(), sealed["tensors"]
        for name in [*ours, *theirs]:
            if ours.get(name) != theirs.get(name):
                there, here = (side.get(name, "missing") for side in (theirs, ours))
                return f"{name} (type, shape, strides, offset) is {there} there and {here} here"
        return None

    def bind(self, buffer: Buffer) -> list[torch.Tensor]:
        """Makes the module's tensors views of the buffer, and returns each region's bytes.

        Each region is a storage of its own, as it was, so that saving and copying work as usual.
        """
        parts = [
            torch.from_dlpack(buffer[region.offset : region.offset + region.storage.nbytes()])
            for region in self.regions
        ]
        # An empty one would have a neighbour's address, and torch.save would take it for that.
        parts = [part if len(part) else part.new_empty(0) for part in parts]
        self._place([part.untyped_storage() for part in parts])
        return parts

    def unbind(self) -> None:
        self._place([region.storage for region in self.regions])

    def _place(self, storages: list[torch.UntypedStorage]) -> None:
        for region, storage in zip(self.regions, storages, strict=True):
            twins: dict[int, torch.Tensor] = {}
            for name, tensor in region.tensors.items():
                if id(tensor) not in twins:
                    twins[id(tensor)] = _like(tensor, storage).requires_grad_(False)
                path, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(path), attribute, twins[id(tensor)])
