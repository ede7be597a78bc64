"""Where each of a module's tensors lies in one buffer."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from gpupool import Buffer, InvalidArgumentError
from gpupool._arrays import is_dense
from gpupool._typing import Self
from gpupool.torch._digests import first_difference
from gpupool.torch._exit import end_at_exit
from gpupool.torch._read_only import guard, refuse_loading
from gpupool.torch._tensors import bytes_of, same_view, set_tensor, tensors_of, with_class_of

ALIGNMENT = 256
# The widest vector of a CPU. Its libraries may add numbers in an order that depends on their
# address within a vector. `keeps_alignment` keeps that, so results stay the same to the last bit.
VECTOR_BYTES = 64
# Each worker gets its own copy of a PyTorch buffer up to this size.
PRIVATE_BYTES = 1 << 20


def _round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


@dataclasses.dataclass
class PlacedStorage:
    """One storage, its offset in the buffer, and the tensors that view it."""

    offset: int
    storage: torch.UntypedStorage
    tensors: dict[str, torch.Tensor]

    @property
    def name(self) -> str:
        return next(iter(self.tensors))

    @property
    def end(self) -> int:
        return int(self.offset + self.storage.nbytes())

    def bytes_in(self, buffer: Buffer) -> torch.Tensor:
        """Its bytes, as a storage of their own, so that saving and copying work as usual."""
        data = torch.from_dlpack(buffer[self.offset : self.end])
        # An empty one would have a neighbour's address, and torch.save would take it for that.
        if len(data) == 0:
            return data.new_empty(0)
        return data


@dataclasses.dataclass
class TensorLayout:
    """A module, and its storages in the order in which they lie in the buffer."""

    module: torch.nn.Module
    storages: list[PlacedStorage]

    @classmethod
    def of(cls, module: torch.nn.Module, *, keeps_alignment: bool = False) -> Self:
        """Lays out the module's storages, one after another."""
        storages: dict[torch.UntypedStorage, PlacedStorage] = {}
        end = 0
        for name, tensor in tensors_of(module):
            if not is_dense(tensor):
                raise InvalidArgumentError(f"{name} cannot be shared: it is not a dense tensor")
            storage = tensor.untyped_storage()
            if storage not in storages:
                shift = storage.data_ptr() % VECTOR_BYTES if keeps_alignment else 0
                storages[storage] = PlacedStorage(_round_up(end, ALIGNMENT) + shift, storage, {})
                end = storages[storage].end
            storages[storage].tensors[name] = tensor
        return cls(module, list(storages.values()))

    @classmethod
    def described(cls, module: torch.nn.Module, description: Mapping[str, list[Any]]) -> Self:
        """The layout that `describe` gave, for a module with the same names and shapes."""
        present = dict(tensors_of(module))
        ours = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in present.items()}
        theirs = {name: entry[:2] for name, entry in description.items()}
        name = first_difference(ours, theirs)
        if name:
            loaded, built = (side.get(name, "missing") for side in (theirs, ours))
            raise InvalidArgumentError(
                f"{name} cannot be shared: it is {loaded} when loaded, but {built} when built"
            )
        storages: dict[str, PlacedStorage] = {}
        for name, (_, shape, strides, start, tie, (first, offset, size)) in description.items():
            if first not in storages:
                storage = torch.UntypedStorage(size, device="meta")
                storages[first] = PlacedStorage(offset, storage, {})
            placed = storages[first]
            view = torch.empty(0, dtype=present[name].dtype, device="meta")
            view.set_(placed.storage, start, shape, strides)
            placed.tensors[name] = placed.tensors.get(tie, with_class_of(view, present[name]))
        return cls(module, list(storages.values()))

    @property
    def size_bytes(self) -> int:
        return max([1, *(placed.end for placed in self.storages)])

    def describe(self) -> dict[str, list[Any]]:
        """Each tensor's type, shape, strides, start, first name and storage, as for JSON."""
        first_names: dict[int, str] = {}
        return {
            name: [
                str(tensor.dtype),
                list(tensor.shape),
                list(tensor.stride()),
                tensor.storage_offset(),
                first_names.setdefault(id(tensor), name),
                [placed.name, placed.offset, placed.storage.nbytes()],
            ]
            for placed in self.storages
            for name, tensor in placed.tensors.items()
        }

    def private_storages(self, patterns: Iterable[str], also: Collection[str] = ()) -> set[str]:
        """The storages that each worker copies: those with only buffers, if small or asked for."""
        buffers = {
            name: placed
            for placed in self.storages
            if not any(isinstance(one, torch.nn.Parameter) for one in placed.tensors.values())
            for name in placed.tensors
        }
        chosen = {name for name in buffers if buffers[name].storage.nbytes() <= PRIVATE_BYTES}
        if isinstance(patterns, str):
            patterns = [patterns]
        for pattern in patterns:
            found = fnmatch.filter(buffers, pattern)
            if not found:
                raise InvalidArgumentError(f"private_buffers: no buffer is named {pattern!r}")
            chosen.update(found)
        return {buffers[name].name for name in chosen.union(also)}

    def use_storage(self, placed: PlacedStorage, storage: torch.UntypedStorage) -> None:
        """Makes the module's tensors that view `placed` view another storage."""
        views: dict[int, torch.Tensor] = {}
        for name, tensor in placed.tensors.items():
            if id(tensor) not in views:
                views[id(tensor)] = same_view(tensor, storage)
            set_tensor(self.module, name, views[id(tensor)])

    def attach(
        self, buffer: Buffer, private: Collection[str], own: Mapping[str, torch.UntypedStorage]
    ) -> None:
        """Gives each storage the published memory, a private copy of it, or its `own` values."""
        shared: dict[str, torch.UntypedStorage] = {}
        for placed in self.storages:
            data = placed.bytes_in(buffer)
            if placed.name in own:
                data = bytes_of(own[placed.name]).to(data.device)
            elif placed.name not in private:
                shared |= dict.fromkeys(placed.tensors, data.untyped_storage())
            elif placed.storage.device.type == "meta":
                data = data.clone()
            else:
                # It goes into the memory that the module was built with, which attributes may view.
                data = bytes_of(placed.storage).copy_(data).to(data.device)
            self.use_storage(placed, data.untyped_storage())
        for name, tensor in tensors_of(self.module):
            if name in shared:
                guard(name, tensor)
        for layer in self.module.modules():
            layer.register_load_state_dict_pre_hook(refuse_loading)
        end_at_exit(buffer.lease, shared.values())
