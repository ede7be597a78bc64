"""The lifetime of the library's objects: what keeps each alive, and what closes with it."""

import weakref
from collections.abc import Iterator
from typing import Generic, NoReturn, TypeVar

from gpupool import _native
from gpupool._native import Handle
from gpupool._typing import Self

T = TypeVar("T")


def free_garbage() -> None:
    """Frees the mapped GPU memory that has become garbage, as any call to a server does first.

    It waits for the GPU, which a destructor must not do: that spoils the capture of a CUDA graph.
    """
    _native.free_garbage()


class WeakMembers(Generic[T]):
    """A set of weak references.

    Unlike a WeakSet, it may be listed while another thread adds to it. It also runs no Python code
    when a member dies, since such code would swallow Ctrl-C.
    """

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def alive(self) -> list[T]:
        members = (reference() for reference in self._references.copy())
        return [member for member in members if member is not None]


class Resource:
    """Something that is open until it is closed or garbage. It keeps its parent alive.

    Closing it closes its children. The library's object is destroyed when its last handle closes.
    Each call in progress and each view of memory has a handle of its own, which is called a pin.
    """

    def __init__(self, handle: Handle, parent: "Resource | None") -> None:
        self._handle = handle
        self._parent = parent
        self._children: WeakMembers[Resource] = WeakMembers()
        if parent is not None:
            parent._children.add(self)

    @property
    def closed(self) -> bool:
        return self._handle.references == 0

    def close(self) -> None:
        """Closes it and all that came from it. It never fails, and may be repeated.

        Mapped memory that a tensor or a memoryview still uses stays, with its lease, until that is
        gone.
        """
        free_garbage()
        descendants = list(self._descendants())
        if descendants and not self._is_in_use(descendants):
            # One call to the server then ends them all.
            for resource in descendants:
                resource._handle.leave_to_parent()
                resource._handle.close()
        else:
            for child in self._open_children():
                child.close()
        self._handle.close()

    def __enter__(self) -> Self:
        self._pin().close()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a gpupool.{type(self).__name__} cannot be pickled or copied; "
            "another process reaches memory through its allocation_id or a name"
        )

    def _open_children(self) -> "list[Resource]":
        return [child for child in self._children.alive() if not child.closed]

    def _descendants(self) -> "Iterator[Resource]":
        for child in self._open_children():
            yield from child._descendants()
            yield child

    def _is_in_use(self, descendants: "list[Resource]") -> bool:
        """Whether anything else, such as a call or a view, holds it or one of its descendants."""
        references = sum(resource._handle.references for resource in [self, *descendants])
        own_handles = 1 + len(descendants)
        references_to_parents = len(descendants)
        return references != own_handles + references_to_parents

    def _pin(self) -> Handle:
        """Keeps the library's object until the result is closed, even if the resource is."""
        pin = self._handle.pin()
        if pin is None:
            raise ValueError(f"the {type(self).__name__.lower()} is closed")
        return pin
