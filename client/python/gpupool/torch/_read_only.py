"""Makes tensors on sealed memory refuse writes, which would otherwise be memory faults.

PyTorch has no read-only tensors, so these get a subclass that overrides just the methods that write
or make views. With __torch_function__ it would see every operation, but it would slow each one
down, and turn off the fused paths of PyTorch's own layers.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpupool import InvalidArgumentError, SealedError

# These methods end in an underscore, as those that write do, but they change no element.
HARMLESS = """
    as_strided_ detach_ rename_ requires_grad_ set_ share_memory_ squeeze_ swapaxes_ swapdims_ t_
    transpose_ unsqueeze_
"""
OPERATORS = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
WRITES = [
    *(
        name
        for name in dir(torch.Tensor)
        if name.endswith("_") and not name.startswith("_") and name not in HARMLESS.split()
    ),
    *(f"__i{operator}__" for operator in OPERATORS.split()),
    "__setitem__",
]
VIEWS = """
    __getitem__ adjoint align_as align_to as_strided broadcast_to chunk conj detach diagonal dsplit
    expand expand_as flatten hsplit moveaxis movedim narrow new permute ravel refine_names rename
    reshape reshape_as select split split_with_sizes squeeze swapaxes swapdims t tensor_split
    transpose unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze
    view view_as vsplit
"""
VIEW_PROPERTIES = "H T data imag mH mT real"

# A tensor can be given other data, as Module.half() does, so it is the storage that is sealed.
_names: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()


def _sealed_name(tensor: torch.Tensor) -> str | None:
    return _names.get(tensor.untyped_storage())


def _refusal(name: str, action: str) -> SealedError:
    return SealedError(
        f"{action} would write to {name}, which is read-only because gpupool shares it with other "
        "workers. Change a copy, or if it is a buffer, name it in private_buffers"
    )


class _Guards:
    """The overriding methods. A guarded class derives from this and from the tensor's own class."""

    plain_class: type[torch.Tensor]

    def numpy(self: Any, **options: bool) -> Any:
        array = self.plain_class.numpy(self, **options)
        if _sealed_name(self) and array.ctypes.data == self.data_ptr():
            array.flags.writeable = False
        return array

    def __copy__(self: Any) -> Any:
        duplicate = copy.copy(_plain(self))
        name = _sealed_name(duplicate)
        if name:
            guard(name, duplicate)
        return duplicate

    # Deep copies and files hold ordinary tensors, and need no gpupool.

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return copy.deepcopy(_plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __format__(self, specification: str) -> str:
        return format(_plain(self), specification)


def _guard_write(name: str) -> Callable[..., Any]:
    def write(self: Any, *arguments: Any, **options: Any) -> Any:
        sealed = _sealed_name(self)
        if sealed:
            raise _refusal(sealed, name)
        return getattr(self.plain_class, name)(self, *arguments, **options)

    return write


def _guard_results(result: Any) -> Any:
    """Guards the views that a method returned. The compiler's tensors have no memory to guard."""
    if not torch.compiler.is_compiling():
        results = result if isinstance(result, tuple | list) else [result]
        for tensor in results:
            if type(tensor) is torch.Tensor and _sealed_name(tensor):
                tensor.__class__ = SharedTensor
    return result


def _guard_view(name: str) -> Callable[..., Any]:
    def view(self: Any, *arguments: Any, **options: Any) -> Any:
        return _guard_results(getattr(self.plain_class, name)(self, *arguments, **options))

    return view


def _guard_property(name: str) -> property:
    plain = getattr(torch.Tensor, name)

    def get(self: Any) -> Any:
        # The compiler would take the plain getter for this one, and go round in circles.
        if torch.compiler.is_compiling():
            return getattr(torch.ops.aten.alias(self), name)
        return _guard_results(plain.__get__(self))

    def assign(self: Any, value: Any) -> None:
        # Assigning to `data` replaces the storage. Assigning to the others writes to it.
        if name != "data":
            sealed = _sealed_name(self)
            if sealed:
                raise _refusal(sealed, f"assigning to {name}")
        plain.__set__(self, value)

    return property(get, assign)


for _name in WRITES:
    setattr(_Guards, _name, _guard_write(_name))
for _name in VIEWS.split():
    if hasattr(torch.Tensor, _name):
        setattr(_Guards, _name, _guard_view(_name))
for _name in VIEW_PROPERTIES.split():
    setattr(_Guards, _name, _guard_property(_name))


@functools.cache
def _guarded(plain_class: Any) -> type:
    members = {"plain_class": plain_class}
    if plain_class is torch.Tensor:
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(f"Shared{plain_class.__name__}", (_Guards, plain_class), members)


SharedTensor = _guarded(torch.Tensor)


def _plain(tensor: Any) -> Any:
    """The same memory, as a tensor of the class that it had before it was guarded."""
    attributes, kind = dict(vars(tensor)), tensor.plain_class
    if kind is torch.Tensor and attributes.pop("_is_param", False):
        kind = torch.nn.Parameter
    duplicate = torch.Tensor._make_subclass(kind, tensor, tensor.requires_grad)
    vars(duplicate).update(attributes)
    return duplicate


def guard(name: str, tensor: torch.Tensor) -> None:
    """From now on, its methods and those of its views refuse to write."""
    _names.setdefault(tensor.untyped_storage(), name)
    if type(tensor) is torch.nn.Parameter:
        # Parameter(tensor) insists that detach() keeps the class, so one class serves for both.
        tensor.__class__ = SharedTensor
        tensor._is_param = True
    elif not isinstance(tensor, _Guards):
        kind: type = type(tensor)
        tensor.__class__ = _guarded(kind)


def refuse_loading(
    module: torch.nn.Module,
    values: Mapping[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    *_: Any,
) -> None:
    """A hook for load_state_dict, which would change the private buffers before it failed."""
    if not metadata.get("assign_to_params_buffers"):
        for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
            if name in values and isinstance(tensor, _Guards) and _sealed_name(tensor):
                raise _refusal(name, "load_state_dict")


def _refuse_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """The fused and foreach forms of an optimizer write without calling a tensor's methods."""
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            if not (tensor.requires_grad and isinstance(tensor, _Guards)):
                continue
            name = _sealed_name(tensor)
            if name:
                raise _refusal(name, f"{type(optimizer).__name__}.step")


register_optimizer_step_pre_hook(_refuse_step)


def refuse_self_modifying_layers(module: torch.nn.Module) -> None:
    """Refuses the layers that are known to write to their weights as they run."""
    for path, layer in module.named_modules():
        if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.max_norm:
            setting = "max_norm"
        elif type(layer).__name__ == "RwkvModel" and layer.config.rescale_every > 0:
            setting = "rescale_every"
        else:
            continue
        raise InvalidArgumentError(
            f"{path or 'the module'} cannot be shared: with {setting}, {type(layer).__name__} "
            "writes to its weights as it runs"
        )
