"""The shapes and types of LMCache's objects, which its keys lack.

LMCache names a chunk by its model, world size, rank and tokens. So an engine in float16 would load
what one in bfloat16 had stored, and compute nonsense. LMCache's adapter has each chunk's layout,
but gives a native plug-in only text and bytes. The layouts are therefore read from the arguments of
the adapter's own call, further up the stack.
"""

import inspect
from collections.abc import Iterable
from typing import Any, TypeAlias

from gpupool._errors import InvalidArgumentError

# The shape and the type of each tensor in an object.
Layout: TypeAlias = tuple[tuple[tuple[int, ...], str], ...]

# An object of plain bytes. Only its size describes it, and a get checks that.
PLAIN: Layout = ()


def _layout(shapes: Iterable[Iterable[int]], dtypes: Iterable[object]) -> Layout:
    layout = tuple((tuple(shape), str(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True))
    is_plain = all(len(shape) == 1 and dtype == "torch.uint8" for shape, dtype in layout)
    return PLAIN if is_plain else layout


def _arguments_of_lmcache() -> dict[str, Any] | None:
    """The variables of the nearest caller that is part of LMCache."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("lmcache."):
        frame = frame.f_back
    return frame.f_locals if frame else None


def _read_layouts(arguments: dict[str, Any]) -> list[Layout]:
    if "objects" in arguments:
        records = [chunk.metadata for chunk in arguments["objects"]]
        return [_layout(it.shapes or [it.shape], it.dtypes or [it.dtype]) for it in records]
    groups = arguments["group_layout_descs"]
    layouts = {number: _layout(group.shapes, group.dtypes) for number, group in groups.items()}
    return [layouts[key.object_group_id] if layouts else PLAIN for key in arguments["keys"]]


def layouts_of_this_call(count: int) -> list[Layout]:
    """One for each key that LMCache is storing, loading or looking up on this thread."""
    arguments = _arguments_of_lmcache()
    if arguments is None:
        return [PLAIN] * count
    try:
        return _read_layouts(arguments)
    except (AttributeError, KeyError, TypeError) as error:
        raise InvalidArgumentError(
            "this version of LMCache does not show the types of its objects as 0.5.7 does, so "
            f"nothing is cached ({type(error).__name__}: {error})"
        ) from None
