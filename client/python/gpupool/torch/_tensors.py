"""Small operations on a module's tensors and their storages."""

from collections.abc import Iterator

import torch


def same_view(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """The same view of another storage, with the same class and attributes."""
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return with_class_of(view, tensor)


def with_class_of(view: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The view, with the class and the attributes of another tensor."""
    result = torch.Tensor._make_subclass(type(other), view, other.requires_grad)
    result.__dict__.update(other.__dict__)
    return result


def tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters and buffers. A tied tensor comes once for each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def set_tensor(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(path), attribute, tensor)


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    """Whether a checkpoint has this tensor."""
    path, _, attribute = name.rpartition(".")
    return attribute not in module.get_submodule(path)._non_persistent_buffers_set


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
