"""Runs a caller's `load` on shared memory, and checks that other workers would get all it did."""

import collections
import contextlib
import functools
import json
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from gpupool import Buffer, InvalidArgumentError
from gpupool.torch._attributes import AttributeWalk
from gpupool.torch._digests import digest_bytes, first_difference
from gpupool.torch._tensor_layout import TensorLayout
from gpupool.torch._tensors import bytes_of, tensors_of

# Each tensor that `load` must fill starts with these bytes, so one that it skips can be told from
# one that it fills with zeros.
MARK = bytes.fromhex("d7a5c1ff3b96e4ff5c0df7ff82e9b3ff")
# A shorter tensor could hold the first bytes of the mark by chance.
SHORTEST_MARK = 4
# Flags of transformers and of PyTorch, which come with the tensors that a loader assigns.
IGNORED = {"_is_hf_initialized", "_is_param"}


def _mark_for(data: torch.Tensor) -> torch.Tensor:
    return torch.tensor(list(MARK[: len(data)]), dtype=torch.uint8, device="cpu")


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(
        (one.device, one.data_ptr(), one.stride())
        == (other.device, other.data_ptr(), other.stride())
    )


def _is_json(value: object) -> bool:
    """Whether JSON gives it back as it is, types and all."""
    try:
        return repr(json.loads(json.dumps(value))) == repr(value)
    except (TypeError, ValueError, RecursionError):
        return False


def _refuse_untied(name: str, other: str) -> NoReturn:
    raise InvalidArgumentError(
        f"load() has different values for {other} and {name}, which build() ties together"
    )


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    if _same_memory(one, other):
        return False
    return digest_bytes(one.to(other.dtype)) != digest_bytes(other)


class _TieCheck:
    """Sees when one call of load_state_dict has two values for one tensor. The last would win."""

    def __init__(self, layout: TensorLayout) -> None:
        self._module = layout.module
        names_by_view = collections.defaultdict(list)
        for name, (*view, _, storage) in layout.describe().items():
            names_by_view[repr((view, storage))].append(name)
        tied = [names for names in names_by_view.values() if len(names) > 1]
        self.ties = {name: names[0] for names in tied for name in names}
        """For each name of a tied tensor, the first of its names."""
        self.conflict: tuple[str, str] | None = None
        self._call: object = None
        self._offered: dict[str, tuple[str, torch.Tensor]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name in self.ties:
                layer = self._module.get_submodule(name.rpartition(".")[0])
                hook = functools.partial(self._see, name)
                hooks.enter_context(layer.register_load_state_dict_pre_hook(hook))
            hooks.callback(self._offered.clear)
            yield

    def _see(
        self, name: str, _: object, values: Mapping[str, Any], prefix: str, *more: object
    ) -> None:
        # Each call of load_state_dict has one list of errors, by which it can be recognised.
        errors = more[-1]
        if errors is not self._call:
            self._call = errors
            self._offered.clear()
        key = prefix + name.rpartition(".")[2]
        value = values.get(key)
        if isinstance(value, torch.Tensor) and not value.is_meta:
            other, earlier = self._offered.setdefault(self.ties[name], (key, value))
            if _differ(value, earlier):
                self.conflict = key, other


class CheckedLoad:
    """One run of `load`."""

    def __init__(self, layout: TensorLayout) -> None:
        self._layout = layout
        self._module = layout.module
        self._ties = _TieCheck(layout)
        self._bytes: dict[str, torch.Tensor] = {}
        self._ours: dict[str, tuple[torch.Tensor, int]] = {}
        self.untouched: set[str] = set()
        """The storages that still hold what `build` computed, with no sign of a write."""
        self.attributes: dict[str, dict[str, object]] = {}
        """The plain values that `load` assigned, by module."""

    def run(self, buffer: Buffer, load: Callable[[Any], object]) -> None:
        """Fills the buffer, and leaves the module as it was built."""
        try:
            self._prepare(buffer)
            state = AttributeWalk(self._module, IGNORED).digests()
            layers = {path: (one, dict(vars(one))) for path, one in self._module.named_modules()}
            with self._ties.watching():
                load(self._module)
            if self._ties.conflict:
                _refuse_untied(*self._ties.conflict)
            self._take_in_replacements()
            self._check_storages()
            for path, (layer, before) in layers.items():
                self._take_attributes(path, layer, before)
            name = first_difference(AttributeWalk(self._module, IGNORED).digests(), state)
            if name:
                raise InvalidArgumentError(
                    f"{name} cannot be shared: load() changed it, and other workers run only "
                    "build(). Set it in build(), or make it a buffer"
                )
        except BaseException as error:
            # Whoever keeps the exception must not keep the memory from the next writer.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self._bytes.clear()
            self._ours.clear()
            for placed in self._layout.storages:
                # A load that was refused may have removed a layer.
                with contextlib.suppress(AttributeError):
                    self._layout.use_storage(placed, placed.storage)

    def _prepare(self, buffer: Buffer) -> None:
        """Copies in what `build` has computed, and marks the rest."""
        for placed in self._layout.storages:
            data = placed.bytes_in(buffer)
            self._bytes[placed.name] = data
            if placed.storage.device.type == "meta":
                data[: len(MARK)].copy_(_mark_for(data))
            else:
                data.copy_(bytes_of(placed.storage))
            self._layout.use_storage(placed, data.untyped_storage())
        # They are detached, so that they stay ours even if `load` assigns to a parameter's data.
        self._ours = {name: (one.detach(), one._version) for name, one in tensors_of(self._module)}

    def _take_in_replacements(self) -> None:
        """Copies in the tensors that replaced ours, as with assign=True."""
        loaded = dict(tensors_of(self._module))
        changed = sorted(loaded.keys() ^ self._ours.keys())
        if changed:
            raise InvalidArgumentError(
                f"load() added or removed {changed[0]}; only build() may shape the module"
            )
        sources: dict[str, str] = {}
        for placed in self._layout.storages:
            for name, built in placed.tensors.items():
                tensor, (ours, _) = loaded[name], self._ours[name]
                if (tensor.shape, tensor.dtype) != (ours.shape, ours.dtype):
                    raise InvalidArgumentError(
                        f"load() made {name} {tensor.dtype} {list(tensor.shape)}, "
                        f"but build() makes it {ours.dtype} {list(ours.shape)}"
                    )
                if not _same_memory(tensor, ours):
                    other = sources.setdefault(self._ties.ties.get(name, name), name)
                    if _differ(tensor, loaded[other]):
                        _refuse_untied(name, other)
                    ours.copy_(tensor)
                    # Every worker's tensor will have the attributes that it was built with.
                    vars(tensor).update(vars(built) | vars(tensor))

    def _check_storages(self) -> None:
        """Refuses a load that left a mark in place, and notes what it left as it was built."""
        unwritten = []
        for placed in self._layout.storages:
            data = self._bytes[placed.name]
            views = [self._ours[name] for name in placed.tensors]
            saw_write = any(view._version != version for view, version in views)
            if placed.storage.device.type != "meta":
                if not saw_write and data.cpu().equal(bytes_of(placed.storage)):
                    self.untouched.add(placed.name)
                continue
            is_marked = len(data) > 0 and data[: len(MARK)].cpu().equal(_mark_for(data))
            if is_marked and (len(data) >= SHORTEST_MARK or not saw_write):
                unwritten.append(placed.name)
        if unwritten:
            more = ", ..." if len(unwritten) > 5 else ""
            raise InvalidArgumentError(
                f"load(module) must fill the module that it is given, and left {len(unwritten)} of "
                f"its tensors unwritten: {', '.join(unwritten[:5])}{more}"
            )

    def _take_attributes(self, path: str, layer: object, before: Mapping[str, object]) -> None:
        """Moves plain values that `load` assigned to `attributes`, so other changes stand out."""
        now = vars(layer)
        for key in [key for key in now if key not in before or now[key] is not before[key]]:
            if key != "training" and _is_json(now[key]):
                self.attributes.setdefault(path, {})[key] = now.pop(key)
                if key in before:
                    now[key] = before[key]
