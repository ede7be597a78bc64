"""One copy of a model's weights for all of a host's workers."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

import gpupool
from gpupool.torch._devices import find_device
from gpupool.torch._skeleton import Skeleton, build_hollow, tensors_of

M = TypeVar("M", bound=torch.nn.Module)

# Starts each tensor that `load` must fill. Zeros that it left out would look like weights.
MARK = bytes.fromhex("d7a5c1ff3b96e4ff5c0df7ff82e9b3ff")
# A shorter tensor could hold its part of the mark by chance.
SHORTEST_MARK = 4


def _mark_for(part: torch.Tensor) -> torch.Tensor:
    return torch.tensor(list(MARK[: len(part)]), dtype=torch.uint8, device=part.device)


def _prepare(skeleton: Skeleton, buffer: gpupool.Buffer) -> dict[str, torch.Tensor]:
    """Copies in what `build` has computed, and marks the rest. Returns the marked bytes."""
    marked = {}
    for region, part in zip(skeleton.regions, skeleton.bind(buffer), strict=True):
        if region.storage.device.type != "meta":
            part.untyped_storage().copy_(region.storage)
        elif len(part) >= SHORTEST_MARK:
            start = part[: len(MARK)]
            marked[next(iter(region.tensors))] = start.copy_(_mark_for(start))
    return marked


def _take_in_replacements(module: torch.nn.Module, shared: dict[str, torch.Tensor]) -> str | None:
    """Copies in the tensors that replaced ours, as with assign=True, or says what is wrong."""
    loaded = dict(tensors_of(module))
    if changed := sorted(loaded.keys() ^ shared.keys()):
        return f"load() added or removed {changed[0]}; only build() may shape the module"
    for name, tensor in loaded.items():
        ours = shared[name]
        if (tensor.shape, tensor.dtype) != (ours.shape, ours.dtype):
            return (
                f"load() made {name} {tensor.dtype} {list(tensor.shape)}, "
                f"but build() makes it {ours.dtype} {list(ours.shape)}"
            )
        if (tensor.device, tensor.data_ptr()) != (ours.device, ours.data_ptr()):
            ours.copy_(tensor)
    return None


def _find_unwritten(marked: dict[str, torch.Tensor]) -> str | None:
    if left := [name for name, start in marked.items() if start.equal(_mark_for(start))]:
        return (
            f"load(module) must fill the module that it is given, and left {len(left)} of its "
            f"tensors unwritten: {', '.join(left[:5])}{', ...' * (len(left) > 5)}"
        )
    return None


def _fill(skeleton: Skeleton, buffer: gpupool.Buffer, load: Callable[[M], object]) -> None:
    marked = _prepare(skeleton, buffer)
    # Detached, so that they stay ours even if `load` assigns to a parameter's data.
    shared = {name: tensor.detach() for name, tensor in tensors_of(skeleton.module)}
    try:
        load(skeleton.module)
        if fault := _take_in_replacements(skeleton.module, shared) or _find_unwritten(marked):
            raise gpupool.InvalidArgumentError(fault)
    finally:
        # An exception keeps this frame, and must not keep the memory from the next writer.
        marked.clear()
        shared.clear()
        skeleton.unbind()


def shared_module(
    name: str,
    build: Callable[[], M],
    load: Callable[[M], object],
    *,
    device: gpupool.Device | torch.device | str | None = None,
    mode: gpupool.OpenMode = "create",
    timeout: float | None = None,
    linger: float | None = None,
    keep: bool = False,
) -> M:
    """A module whose parameters and buffers are the one read-only copy that `name` publishes.

    Every caller runs `build()`, which makes the module without reading weights; its parameters
    take no memory. The first also runs `load(module)`, which fills it in place, while the others
    wait. If that one fails or dies, another takes over. With mode "wait" a caller never loads, and
    with "fail" it does not wait either.

    `device` is one of gpupool's or PyTorch's; by default, the current GPU, or host memory if no
    GPU is served. `timeout` is as for Lease.open_name, and `linger` and `keep` as for Name.seal.

    The module is in eval mode, and holds a lease until its tensors are garbage. Writing to them is
    a memory fault.
    """
    module: M = build_hollow(build)
    skeleton = Skeleton(module)
    with contextlib.ExitStack() as stack, torch.no_grad():
        if not isinstance(device, gpupool.Device):
            device = find_device(stack.enter_context(gpupool.connect()), device)
        lease = stack.enter_context(device.lease())
        opened = stack.enter_context(lease.open_name(name, mode, mapped=True, timeout=timeout))
        if opened.writer:
            buffer = lease.alloc(max(skeleton.size_bytes, 1), mapped=True, label="shared_module")
            _fill(skeleton, buffer, load)
            opened.seal([buffer], skeleton.metadata(), linger=linger, keep=keep)
        elif difference := skeleton.difference_from(opened.metadata):
            raise gpupool.InvalidArgumentError(
                f"the name {name!r} holds another model: {difference}. Use another name, or "
                "delete this one"
            )
        skeleton.bind(opened.buffers[0])
    module.eval()
    return module
