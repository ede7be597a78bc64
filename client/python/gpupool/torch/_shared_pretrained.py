"""One copy of a model of transformers for all of a host's workers.

The source and the options give a name (_checkpoint). The first worker to open it (_model_name)
loads the weights. Each worker then builds the model without weights (_transformers_hooks), and
points its tensors at the sealed memory (_rebuilt_model).
"""

import functools
import os
from collections.abc import Iterable
from typing import Any

import torch

import gpupool
from gpupool.torch._model_name import ModelName

FORMAT = "gpupool.torch.shared_pretrained 1"


def _makes_models(kind: object) -> bool:
    """Tokenizers and configs have a from_pretrained too. Only the Auto classes have from_config."""
    if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        return False
    return issubclass(kind, torch.nn.Module) or hasattr(kind, "from_config")


def shared_pretrained(
    model_class: Any,
    source: str | os.PathLike[str],
    /,
    *model_args: object,
    device: gpupool.Device | torch.device | str | None = None,
    mode: gpupool.OpenMode = "create",
    timeout: float | None = None,
    linger: float | None = None,
    keep: bool = False,
    evictable: bool | None = None,
    private_buffers: Iterable[str] = (),
    **options: Any,
) -> Any:
    """What `model_class.from_pretrained(source, **options)` gives, on weights that workers share.

    `model_class` is a model class or an Auto class of transformers, and `source` a name on the hub
    or a folder. The first caller loads the weights, and the others open no weight file. The name is
    made from the class, the options and the commit or the folder's files, so it is never stale.

    The named options are those of `shared_module`. What cannot be shared exactly is refused with
    InvalidArgumentError.
    """
    if not _makes_models(model_class):
        raise TypeError(f"expected a model class of transformers, not {model_class!r}")
    # These import transformers, which is optional and slow to import.
    from gpupool.torch import _checkpoint, _rebuilt_model

    checkpoint = _checkpoint.Checkpoint(model_class, os.fspath(source), model_args, options)
    model_name = ModelName(
        checkpoint.name(FORMAT), FORMAT, device, mode, timeout, linger, keep, evictable
    )
    write = functools.partial(_rebuilt_model.write, checkpoint)
    with torch.inference_mode(False), model_name.open(write) as (buffer, manifest):
        rebuilt = _rebuilt_model.RebuiltModel(checkpoint, manifest)
        return rebuilt.attach(buffer, private_buffers)
