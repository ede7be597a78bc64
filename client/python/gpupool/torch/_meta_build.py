"""Builds a module whose parameters are on PyTorch's meta device, where they take no memory."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpupool import InvalidArgumentError
from gpupool._arrays import is_dense
from gpupool.torch._attributes import AttributeWalk
from gpupool.torch._tensors import same_view, set_tensor, tensors_of

UNINITIALIZING = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class MetaBuild(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Runs `build`, and moves each parameter to the meta device as it is registered.

    Buffers are left to be computed, since no checkpoint has the non-persistent ones.
    """

    def __init__(self, build: Callable[[], torch.nn.Module]) -> None:
        super().__init__()
        self._build = build
        self.generator = torch.get_rng_state()
        """The state of PyTorch's random numbers that `build` began with."""
        # Each real tensor and storage gets one on the meta device, so that ties are kept.
        self._tensors = WeakIdKeyDictionary()
        self._storages: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._unset: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        outer = _building.meta_build
        _building.meta_build = self
        try:
            with torch.device("cpu"), self:
                self.module = build()
        finally:
            _building.meta_build = outer
        if not isinstance(self.module, torch.nn.Module):
            kind = type(self.module).__name__
            raise TypeError(f"build() must return a torch.nn.Module, not {kind}")
        for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
            if is_dense(buffer) and buffer.untyped_storage() in self._storages:
                set_tensor(self.module, name, self.on_meta(buffer))

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and is_dense(result):
            if function in UNINITIALIZING:
                self._unset.add(result.untyped_storage())
            else:
                # It may be a view, such as .data, through which a write would leave no sign.
                self._unset.discard(result.untyped_storage())
        return result

    def rebuild(self, generator: torch.Tensor) -> torch.nn.Module:
        """Another module, from other random numbers. The caller's sequence goes on as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator)
            return MetaBuild(self._build).module

    def on_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
        if tensor not in self._tensors:
            self._tensors[tensor] = same_view(tensor, self._storages[storage])
        return self._tensors[tensor]

    def is_uninitialized(self, tensor: torch.Tensor) -> bool:
        """Whether it holds whatever its memory held before."""
        return tensor.untyped_storage() in self._unset and tensor._version == 0

    def aliased_buffers(self) -> set[str]:
        """The buffers that plain attributes view. One that views a parameter is refused."""
        names = {tensor.untyped_storage(): name for name, tensor in tensors_of(self.module)}
        aliased = set()
        for attribute, value in AttributeWalk(self.module).objects():
            if isinstance(value, torch.device) and value.type == "meta":
                raise InvalidArgumentError(
                    f"{attribute} cannot be shared: it holds the meta device, where parameters are "
                    "only during build(). Ask a parameter for its device in forward()"
                )
            if not isinstance(value, torch.Tensor):
                continue
            storage = value.untyped_storage() if is_dense(value) else None
            if value.is_meta or (storage is not None and storage in self._storages):
                raise InvalidArgumentError(
                    f"{attribute} cannot be shared: it holds a parameter, or a tensor made from "
                    "one, that the module has not registered there. Register it, as in a "
                    "ParameterList or a ModuleList, or compute it in forward()"
                )
            if storage in names:
                aliased.add(names[storage])
        return aliased


class _Building(threading.local):
    """The hook for new parameters. It acts only on a thread that is in a MetaBuild."""

    meta_build: MetaBuild | None = None

    def __call__(self, module: object, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        if self.meta_build is None or not is_dense(tensor) or tensor.is_meta:
            return None
        return self.meta_build.on_meta(tensor)


# It stays registered, since adding or removing a hook would upset a thread that is running them.
_building = _Building()
torch.nn.modules.module.register_module_parameter_registration_hook(_building)
