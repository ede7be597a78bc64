"""One copy of a module's weights for all of a host's workers.

Each worker builds the module without weights (_meta_build) and lays out its tensors
(_tensor_layout). The first one to open the name (_model_name) loads the weights (_checked_load).
Each then points its tensors at the sealed memory, and guards them (_read_only).
"""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

import gpupool
from gpupool.torch._checked_load import CheckedLoad
from gpupool.torch._digests import digest_storage, first_difference
from gpupool.torch._meta_build import MetaBuild
from gpupool.torch._model_name import Manifest, ModelName
from gpupool.torch._read_only import refuse_self_modifying_layers
from gpupool.torch._tensor_layout import PlacedStorage, TensorLayout
from gpupool.torch._tensors import is_persistent, tensors_of

M = TypeVar("M", bound=torch.nn.Module)

FORMAT = "gpupool.torch.shared_module 2"


def _is_saved(module: torch.nn.Module, placed: PlacedStorage) -> bool:
    return any(is_persistent(module, name) for name in placed.tensors)


def _write(
    meta_build: MetaBuild, layout: TensorLayout, load: Callable[[M], object], lease: gpupool.Lease
) -> tuple[gpupool.Buffer, Manifest]:
    buffer = lease.alloc(layout.size_bytes, mapped=True, label="shared_module")
    checked_load = CheckedLoad(layout)
    with torch.no_grad():
        checked_load.run(buffer, load)
    # What a checkpoint overwrites cannot depend on how it was built. Other buffers can.
    built = {
        placed.name: digest_storage(placed.storage)
        for placed in layout.storages
        if placed.storage.device.type != "meta"
        and (placed.name in checked_load.untouched or not _is_saved(layout.module, placed))
    }
    return buffer, {
        "tensors": layout.describe(),
        "built": built,
        "generator": meta_build.generator.tolist(),
        "untouched": sorted(checked_load.untouched),
        "attributes": checked_load.attributes,
    }


def _computed_differently(
    meta_build: MetaBuild, layout: TensorLayout, manifest: Manifest
) -> list[PlacedStorage]:
    """The storages to which `build` gave other values in the writer, random numbers aside."""
    differing = [
        placed
        for placed in layout.storages
        if placed.name in manifest["built"]
        and not meta_build.is_uninitialized(placed.tensors[placed.name])
        and manifest["built"][placed.name] != digest_storage(placed.storage)
    ]
    if not differing:
        return []
    generator = torch.tensor(manifest["generator"], dtype=torch.uint8)
    again = dict(tensors_of(meta_build.rebuild(generator)))
    return [
        placed
        for placed in differing
        if digest_storage(again[placed.name].untyped_storage()) == digest_storage(placed.storage)
    ]


def _compare(
    meta_build: MetaBuild, layout: TensorLayout, manifest: Manifest, model_name: ModelName
) -> dict[str, torch.UntypedStorage]:
    """Refuses another model's manifest. Returns the buffers that differ in this worker."""
    ours, theirs = layout.describe(), manifest["tensors"]
    name = first_difference(ours, theirs)
    if name:
        there, here = (side.get(name, "missing") for side in (theirs, ours))
        raise model_name.mismatch(
            f"{name} (type, shape, strides, start, tie, storage) is {there} there and {here} here"
        )
    own, untouched = {}, set(manifest["untouched"])
    for placed in _computed_differently(meta_build, layout, manifest):
        if placed.name not in untouched or _is_saved(layout.module, placed):
            raise model_name.mismatch(f"build() gave {placed.name} other values there")
        own[placed.name] = placed.storage
    return own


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
    evictable: bool | None = None,
    private_buffers: Iterable[str] = (),
) -> M:
    """A module whose parameters and large buffers are the one read-only copy that `name` publishes.

    Every caller runs `build()`, which makes the module without reading weights; its parameters
    take no memory. The first also runs `load(module)`, which fills it in place, while the others
    wait. If that one fails or dies, another takes over. With mode "wait" a caller never loads, and
    with "fail" it does not wait either.

    `device` is one of gpupool's or PyTorch's; by default, the current GPU, or host memory if no
    GPU is served. `timeout` is as for Lease.open_name, and `linger`, `keep` and `evictable` as for
    Name.seal; by default the copy is evictable unless it is kept. Each caller gets its own copy of
    the buffers of up to 1 MiB, and of those that match the names or shell patterns in
    `private_buffers`.

    The module is in eval mode, and holds a lease until its shared tensors are garbage. Their
    methods raise SealedError rather than write. State that other workers would lack is refused
    with InvalidArgumentError.
    """
    model_name = ModelName(name, FORMAT, device, mode, timeout, linger, keep, evictable)
    # The checks read version counters, which tensors from inference mode lack.
    with torch.inference_mode(False):
        meta_build = MetaBuild(build)
        module: M = meta_build.module
        refuse_self_modifying_layers(module)
        layout = TensorLayout.of(module)
        private = layout.private_storages(private_buffers, also=meta_build.aliased_buffers())
        write = functools.partial(_write, meta_build, layout, load)
        with model_name.open(write) as (buffer, manifest):
            layout.attach(buffer, private, own=_compare(meta_build, layout, manifest, model_name))
        for path, layer in module.named_modules():
            vars(layer).update(manifest["attributes"].get(path, {}))
        for _, tensor in tensors_of(module):
            tensor.requires_grad_(False)
    module.eval()
    return module
