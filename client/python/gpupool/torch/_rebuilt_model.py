"""Publishes what from_pretrained loaded, and makes the same model again from that."""

from collections.abc import Iterable
from typing import Any

import torch

import gpupool
from gpupool.torch import _transformers_hooks
from gpupool.torch._attributes import AttributeWalk
from gpupool.torch._checkpoint import INCIDENTAL, Checkpoint
from gpupool.torch._digests import digest_storage, first_difference
from gpupool.torch._model_name import Manifest
from gpupool.torch._read_only import refuse_self_modifying_layers
from gpupool.torch._tensor_layout import TensorLayout
from gpupool.torch._tensors import bytes_of, is_persistent, tensors_of

# In these attributes from_pretrained notes what it did. They do not affect what the model computes.
IGNORED = INCIDENTAL | {"_is_hf_initialized", "_weight_conversions"}


def _computed(model: torch.nn.Module) -> dict[str, torch.UntypedStorage]:
    """The buffers that no checkpoint has."""
    buffers = model.named_buffers()
    return {name: one.untyped_storage() for name, one in buffers if not is_persistent(model, name)}


class RebuiltModel:
    """A model that was built without weights, and is otherwise like the one that was loaded."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest) -> None:
        self._manifest = manifest
        self._model = _transformers_hooks.build(checkpoint, manifest["dtype"], manifest["tensors"])
        state = AttributeWalk(self._model, IGNORED).digests()
        name = first_difference(state, manifest["state"])
        if name:
            checkpoint.refuse(f"{name} is not the same as in the model that loaded the weights")
        self._layout = TensorLayout.described(self._model, manifest["tensors"])
        self.computed = _computed(self._model)

    def attach(self, buffer: gpupool.Buffer, private_buffers: Iterable[str]) -> Any:
        own = {
            name: self.computed[name]
            for name, digest in self._manifest["computed"].items()
            if digest != digest_storage(self.computed[name])
        }
        self._layout.attach(buffer, self._layout.private_storages(private_buffers), own)
        # Even without gradients, matmul picks its method by this flag, which changes its rounding.
        trainable = set(self._manifest["trainable"])
        for name, tensor in tensors_of(self._model):
            tensor.requires_grad_(name in trainable)
        return self._model


def write(checkpoint: Checkpoint, lease: gpupool.Lease) -> tuple[gpupool.Buffer, Manifest]:
    """Loads the model, checks that other workers can rebuild it, and copies it to a buffer."""
    loaded = _transformers_hooks.load(checkpoint)
    refuse_self_modifying_layers(loaded.model)
    on_cpu = lease.device.properties().kind == "cpu"
    layout = TensorLayout.of(loaded.model, keeps_alignment=on_cpu)
    for placed in layout.storages:
        if placed.storage.device.type == "meta":
            checkpoint.refuse(f"from_pretrained gives {placed.name} no values")
    manifest: Manifest = {
        "dtype": str(loaded.dtype),
        "tensors": layout.describe(),
        "trainable": [name for name, one in tensors_of(loaded.model) if one.requires_grad],
        "state": AttributeWalk(loaded.model, IGNORED).digests(),
    }
    checkpoint.check_unchanged(loaded.weight_files)
    try:
        rebuilt = RebuiltModel(checkpoint, manifest).computed
    except (gpupool.Error, OSError):
        raise
    except Exception as error:
        checkpoint.refuse_version(f"it cannot build this model without its weights ({error!r})")
    # These buffers come out the same without the weights. A worker that computes other values for
    # one of them keeps its own.
    digests = {name: digest_storage(storage) for name, storage in _computed(loaded.model).items()}
    manifest["computed"] = {
        name: digest for name, digest in digests.items() if digest == digest_storage(rebuilt[name])
    }

    buffer = lease.alloc(layout.size_bytes, mapped=True, label="shared_pretrained")
    for placed in layout.storages:
        placed.bytes_in(buffer).copy_(bytes_of(placed.storage))
    # The loaded tensors may be the files' own pages, so only now have those been read.
    checkpoint.check_unchanged(loaded.weight_files)
    return buffer, manifest
