"""Runs from_pretrained with its weights, or without them. All use of its internals is here.

Without the weights it is still the real function that picks the class, reads the configs, builds
the model and ties it. Only the two steps that find and read the weight files are replaced.
"""

import contextlib
import dataclasses
import importlib
import inspect
import threading
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gpupool.torch._checkpoint import Checkpoint
from gpupool.torch._tensors import is_persistent, set_tensor, tensors_of

READING = ("PreTrainedModel", "_load_pretrained_model")
FINDING = ("_get_resolved_checkpoint_files",)
REPORT = ("LoadStateDictInfo",)

# from_pretrained changes settings of the whole process while it runs, such as the default dtype.
_one_at_a_time = threading.RLock()


@dataclasses.dataclass
class Loaded:
    model: Any
    dtype: torch.dtype
    weight_files: list[str]


def _internal(checkpoint: Checkpoint, path: tuple[str, ...]) -> Any:
    try:
        found = importlib.import_module("transformers.modeling_utils")
        for name in path:
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        checkpoint.refuse_version(error)
    return found


@contextlib.contextmanager
def _replacing(
    checkpoint: Checkpoint, path: tuple[str, ...], step: Callable[..., Any]
) -> Iterator[None]:
    """Has this thread call `step` for a function. It is given the real call and its arguments."""
    owner = _internal(checkpoint, path[:-1])
    original = _internal(checkpoint, path)
    thread, was_called = threading.get_ident(), False

    def dispatch(*arguments: object, **options: object) -> Any:
        nonlocal was_called
        if threading.get_ident() != thread:
            return original(*arguments, **options)
        if was_called:
            checkpoint.refuse("it loads a second checkpoint, which can change apart from it")
        was_called = True
        bound = inspect.signature(original).bind(*arguments, **options)
        return step(lambda: original(*arguments, **options), bound.arguments)

    stored = inspect.getattr_static(owner, path[-1])
    setattr(owner, path[-1], staticmethod(dispatch) if isinstance(owner, type) else dispatch)
    try:
        yield
    finally:
        setattr(owner, path[-1], stored)
    if not was_called:
        checkpoint.refuse_version(f"from_pretrained did not call {path[-1]} for this model")


def load(checkpoint: Checkpoint) -> Loaded:
    # A missing one is refused now, and not after the minutes that loading can take.
    for path in READING, FINDING, REPORT:
        _internal(checkpoint, path)
    seen: dict[str, Any] = {}

    def watch(read: Callable[[], object], arguments: Mapping[str, Any]) -> object:
        try:
            seen["dtype"] = arguments["load_config"].dtype
            seen["weight_files"] = list(arguments["checkpoint_files"])
            is_quantized = arguments["load_config"].hf_quantizer is not None
        except (KeyError, AttributeError, TypeError) as error:
            checkpoint.refuse_version(f"{READING[-1]} has other arguments ({error})")
        if is_quantized:
            checkpoint.refuse("it is quantized")
        return read()

    with _one_at_a_time, torch.device("cpu"), _replacing(checkpoint, READING, watch):
        model = checkpoint.from_pretrained()
    return Loaded(model, **seen)


def _add_placeholders(model: Any, description: Mapping[str, list[Any]]) -> set[str]:
    """Gives the model tensors of one element each. Returns the names that are left to be tied."""
    targets = model.all_tied_weights_keys
    ties = {name: entry[4] for name, entry in description.items()}
    left = {name for name, source in targets.items() if ties.get(name) == ties.get(source)}
    for name, built in list(tensors_of(model)):
        if name in description and name not in left and is_persistent(model, name):
            dtype = getattr(torch, description[name][0].removeprefix("torch."))
            # from_pretrained does not tie tensors whose values differ, so these must differ.
            value = 1 if name in targets else 0
            tensor = torch.full((), value, dtype=dtype).expand(built.shape)
            if isinstance(built, torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            tensor._is_hf_initialized = True
            set_tensor(model, name, tensor)
    return left


def build(checkpoint: Checkpoint, dtype: str, description: Mapping[str, list[Any]]) -> Any:
    """The model, with placeholders for the weights in `description`. No weight file is opened."""
    report = _internal(checkpoint, REPORT)

    def find(*_: object) -> object:
        # This is like an index of shards, which gives the dtype if the config has none.
        return None, {"dtype": dtype.removeprefix("torch.")}

    def read(_: object, arguments: Mapping[str, Any]) -> object:
        # Its other fields are sets, lists and dicts of what went wrong.
        blanks = {key: kind() for key, kind in typing.get_type_hints(report).items()}
        missing_keys = _add_placeholders(arguments["model"], description)
        return report(**(blanks | {"missing_keys": missing_keys})), None

    with (
        _one_at_a_time,
        torch.device("cpu"),
        _replacing(checkpoint, FINDING, find),
        _replacing(checkpoint, READING, read),
    ):
        return checkpoint.from_pretrained()
