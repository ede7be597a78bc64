"""Walks and digests what a module holds besides its parameters and buffers.

Workers share only tensors, so each must get the same values for all the rest by itself.
"""

import contextlib
import logging
import types
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from gpupool import InvalidArgumentError
from gpupool._arrays import is_dense
from gpupool.torch._digests import DIGEST_LENGTH, digest_bytes, digest_text

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Only their names are compared, since what they refer to belongs to the process.
NAMED = (type, types.ModuleType, logging.Logger, torch.utils.hooks.RemovableHandle)
NOT_ATTRIBUTES = frozenset({"_parameters", "_buffers", "_modules", "training"})
# The dicts of hooks. Their keys count the hooks of the whole process, so only values are compared.
HOOKS = frozenset(key for key, value in vars(torch.nn.Module()).items() if isinstance(value, dict))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _derived(layer: torch.nn.Module) -> Iterator[str]:
    """The attributes that PyTorch makes anew from the parameters."""
    if isinstance(layer, torch.nn.RNNBase):
        yield from ("_flat_weights", "_flat_weight_refs")
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm):
            yield hook.name
        elif isinstance(hook, BasePruningMethod):
            yield hook._tensor_name


def attributes_of(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    for path, layer in module.named_modules():
        left_out = NOT_ATTRIBUTES.union(_derived(layer))
        for key, value in vars(layer).items():
            if key in left_out or (key in HOOKS and not value):
                continue
            if key in HOOKS:
                value = list(value.values())
            yield join(path, key), value
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            for key, value in getattr(tensor, "__dict__", {}).items():
                yield join(path, f"{name}.{key}"), value


def _closure(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        # The cell of a variable that has no value yet raises this.
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def _reduced(value: object) -> object:
    """What a copy of an object would be made from, which includes what C code keeps in it."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parts = value.__reduce_ex__(4)
        if isinstance(parts, str):
            return parts
        # Any further parts are iterators over its items.
        return parts[:3], [list(items or ()) for items in parts[3:5]]
    return None


class AttributeWalk:
    """Follows a module's attributes through containers, objects and closures."""

    def __init__(self, module: torch.nn.Module, ignored: Collection[str] = ()) -> None:
        self._module = module
        self._ignored = ignored
        # By id. Each object is kept here, so that no other can get its id.
        self._seen: dict[int, tuple[object, str]] = {
            id(layer): (layer, f"the module {path}") for path, layer in module.named_modules()
        }

    def _parts(self, value: Any) -> list[object]:
        """The objects that a value is made of."""
        if isinstance(value, NAMED):
            return [getattr(value, "__name__", None)]
        if isinstance(value, torch.Tensor):
            return [str(value.dtype)]
        if isinstance(value, types.FunctionType):
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value)]
        if isinstance(value, types.CodeType):
            # Python 3.10 has only the short name.
            name = getattr(value, "co_qualname", value.co_name)
            return [name, value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, weakref.ref):
            return [value()]
        if type(value) in (list, tuple, set, frozenset):
            return list(value)
        if type(value) is dict:
            return [item for item in value.items() if item[0] not in self._ignored]
        return [_reduced(value), getattr(value, "__dict__", None)]

    def objects(self) -> Iterator[tuple[str, object]]:
        """Each object that an attribute leads to, with that attribute's name."""
        for name, attribute in attributes_of(self._module):
            waiting = [attribute]
            while waiting:
                value = waiting.pop()
                if type(value) not in ATOMS and id(value) not in self._seen:
                    self._seen[id(value)] = value, name
                    waiting += self._parts(value)
                    yield name, value

    def digests(self) -> dict[str, str]:
        """For each attribute, a text that is the same in every process in which its value is."""
        state = dict(attributes_of(self._module))
        for path, layer in self._module.named_modules():
            state[join(path, "__class__")] = type(layer)
            if type(layer).get_extra_state is not torch.nn.Module.get_extra_state:
                state[join(path, "get_extra_state()")] = layer.get_extra_state()
        digests = {}
        for name, value in state.items():
            try:
                if name.rpartition(".")[2] not in self._ignored:
                    digests[name] = self.digest(value)
            except RecursionError:
                message = f"{name} cannot be shared: it is nested too deeply to be checked"
                raise InvalidArgumentError(message) from None
        return digests

    def digest(self, value: Any) -> str:
        if type(value) in ATOMS:
            text = repr(value)
            return text if len(text) <= DIGEST_LENGTH else digest_text(text)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"
            parts = [self.digest(part) for part in self._parts(value)]
            if isinstance(value, torch.Tensor):
                parts.append(_digest_tensor(value))
            elif type(value) in (dict, set, frozenset):
                parts.sort()
            self._seen[id(value)] = value, digest_text(repr((type(value).__qualname__, parts)))
        return self._seen[id(value)][1]


def _digest_tensor(tensor: torch.Tensor) -> str:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return "no values"
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if not is_dense(tensor):
        return repr(tensor)
    return f"{list(tensor.shape)} {digest_bytes(tensor)}"
