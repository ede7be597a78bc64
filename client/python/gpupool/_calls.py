"""Calls into the library, and the lifetimes of what they make."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Generic, NoReturn, Self, TypeVar

from gpupool import _abi, _layout
from gpupool._native import Handle

T = TypeVar("T")

# Python sees Ctrl-C only between calls, so a long wait is made of calls this short.
WAIT_SLICE_MS = 200


class WeakMembers(Generic[T]):
    """Unlike a WeakSet, it may be listed while another thread adds to it, and it runs no Python
    code when a member dies, where Ctrl-C would be swallowed."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def alive(self) -> list[T]:
        members = (reference() for reference in self._references.copy())
        return [member for member in members if member is not None]


class Resource:
    """Something that is open until it is closed or garbage. It keeps its parent alive.

    Closing it closes its children. The library's object is destroyed when the last handle lets go,
    and each call in progress and each view of memory has one.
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
        """Lets go of it and of all that came from it. It never fails, and may be repeated.

        Mapped memory that a tensor or a memoryview still uses stays, with its lease, until that is
        gone.
        """
        descendants = list(self._descendants())
        held = sum(resource._handle.references for resource in descendants)
        # If each is held only by itself and its children, one call to the server ends them all.
        if descendants and held + self._handle.references == 2 * len(descendants) + 1:
            for resource in descendants:
                resource._handle.defer()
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

    def _pin(self) -> Handle:
        pin = self._handle.pin()
        if pin is None:
            raise ValueError(f"the {type(self).__name__.lower()} is closed")
        return pin


def call(
    name: str, subject: Resource | Handle | ctypes.c_void_p | bytes | None, *arguments: object
) -> None:
    """Calls gpupool_NAME, whose first argument no other thread can destroy meanwhile."""
    if isinstance(subject, Resource):
        with subject._pin() as pin:
            return call(name, pin, *arguments)
    first = subject.address if isinstance(subject, Handle) else subject
    if error := _abi.function(name)(first, *arguments):
        try:
            raise _layout.read_error(error)
        finally:
            _abi.function("error_free")(error)


def create(
    kind: int,
    name: str,
    parent: Resource,
    *arguments: object,
    count: int = 1,
    needed: Handle | None = None,
) -> list[Handle]:
    """Calls a function whose last argument receives new objects."""
    out = (ctypes.c_void_p * count)()
    with parent._pin() as pin:
        try:
            call(name, pin, *arguments, out)
        except BaseException:
            # Ctrl-C is raised once the call has returned, perhaps with success.
            for address in filter(None, out):
                Handle(kind, address, pin).close()
            raise
        return [Handle(kind, address or 0, pin, needed) for address in out]


def fetch(record: type[T], name: str, subject: Resource, *arguments: object) -> T:
    """Calls a function that fills in a struct."""
    kind: type = record
    out = _abi.sized(_layout.struct_of(kind))
    call(name, subject, *arguments, out)
    return _layout.read(record, ctypes.addressof(out.contents))


def collect(record: type[T], name: str, subject: Resource, *arguments: object) -> list[T]:
    """Calls a function that visits items."""
    items: list[T] = []
    failures: list[BaseException] = []
    context = (lambda address: items.append(_layout.read(record, address)), failures)
    call(name, subject, *arguments, _abi.LIBRARY.gpupool_python_visit, id(context))
    if failures:
        raise failures.pop()
    return items
